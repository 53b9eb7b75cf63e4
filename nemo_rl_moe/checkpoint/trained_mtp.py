"""The multi-token-prediction (MTP) layers that a run trained, which replace the base's."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nemo_rl_moe.checkpoint.trained import TrainedWeights
from nemo_rl_moe.checkpoint.untrained import UntrainedParts
from nemo_rl_moe.models.fp8 import SCALES, fused_name
from nemo_rl_moe.models.naming import renamed
from nemo_rl_moe.models.tensors import EMBEDDING, HEAD


@dataclass(frozen=True)
class TrainedMtp:
    """What an export writes of the trained MTP layers."""

    trained: TrainedWeights
    # DeepSeek and GLM repeat the embedding and the head in the layer. This names their originals.
    copies: Mapping[str, str]

    @classmethod
    def take_from(
        cls, parts: UntrainedParts, trained: TrainedWeights
    ) -> "tuple[TrainedMtp | None, UntrainedParts]":
        """Return the trained layers, if there are any, and the base's `parts` without them."""
        mtp, layers = trained.model.mtp, range(trained.fields.mtp.distinct_layers)
        if not (mtp and layers):
            return None, parts
        prefixes = tuple(prefix for layer in layers for prefix in mtp.prefixes(layer))
        stale = {
            name
            for name in parts.stored
            if name.startswith(prefixes) or name.removesuffix(SCALES) in trained.mtp_shapes
        }
        head = EMBEDDING if trained.model.tied_embeddings else HEAD
        originals = {".embed_tokens.weight": EMBEDDING, ".shared_head.head.weight": head}
        copies = {n: originals[end] for n in sorted(stale) for end in originals if n.endswith(end)}
        kept = {name: each for name, each in parts.stored.items() if name not in stale}
        rest = replace(parts, stored=kept, mtp_keys=parts.mtp_keys or mtp.config)
        return cls(trained, copies), rest

    def tensors(self, dtype: torch.dtype, masters: bool) -> Iterator[tuple[str, Tensor]]:
        yield from self.trained.mtp(dtype, masters)
        for name, original in self.copies.items():
            yield name, self.trained.weight(original, dtype, masters).to(dtype)

    def modules(self) -> list[str]:
        """The modules that an FP8 export must list, as it does not quantise them."""
        matrices = [name for name, shape in self.trained.mtp_shapes.items() if len(shape) > 1]
        published = (renamed(name, self.trained.model.naming.published) for name in matrices)
        modules = [name.removesuffix(".weight") for name in (*published, *self.copies)]
        return list(dict.fromkeys([*modules, *map(fused_name, modules)]))
