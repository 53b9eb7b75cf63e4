"""vLLM's drafter for speculative decoding, which borrows the model's embedding and head."""

import contextlib
from collections.abc import Iterator

from torch import nn


@contextlib.contextmanager
def without_borrowed_modules(drafter: nn.Module, model: nn.Module) -> Iterator[None]:
    """Take the model's own modules out of the drafter during the block.

    A reload then covers exactly the weights that would otherwise stay dummy ones.
    """
    borrowed = {module for module in model.modules() if list(module.parameters())}
    with contextlib.ExitStack() as stack:
        pending = [drafter]
        for parent in pending:
            for name, child in list(parent._modules.items()):
                if child in borrowed:
                    stack.callback(setattr, parent, name, child)
                    setattr(parent, name, nn.Identity())
                elif child is not None:
                    pending.append(child)
        yield
