"""Keep Qwen4's n-gram tables out of vLLM's layerwise reload.

vLLM holds a table of about 100 GB in host memory, and its reload would make a copy on the GPU. A
table needs no processing, so its own loader can write each shard straight into it.
"""

import contextlib
from collections.abc import Iterator

from torch import nn

_NAME = "ple_embedding"


@contextlib.contextmanager
def without_ngram_tables(model: nn.Module) -> Iterator[None]:
    """Hide the tables and their hash constants from `model.modules()` during the block."""
    owners = [module for module in model.modules() if _NAME in module._modules]
    hidden = [owner._modules.pop(_NAME) for owner in owners]
    try:
        yield
    finally:
        for owner, table in zip(owners, hidden, strict=True):
            owner._modules[_NAME] = table
