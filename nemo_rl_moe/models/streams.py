"""Specs of hyper-connections, which replace the one residual stream with several.

Every stream starts as a copy of the embedding. A connection around each mixer and each MLP makes
the block's input from the streams, and writes its output back. The last stage merges the streams.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Literal

from nemo_rl_moe.models.weights import Replicated

Block = Literal["attention", "mlp"]


@dataclass(frozen=True)
class GatedStreams:
    """Qwen4's gated residual: a block reads a gated mean of the normalised streams."""

    count: int
    rank: int  # of the projection that gives the gates

    has_norms: ClassVar[bool] = False  # the blocks and the output layer have no norm of their own

    def weights(self, hidden: int, block: Block) -> Iterator[Replicated]:
        name = f"{block}_connection"
        hf_name = "attn_hyper_connection" if block == "attention" else "mlp_hyper_connection"
        yield from self._reading(name, hf_name, hidden)
        shape = self.count, self.count * hidden
        yield Replicated(f"{name}.inject", f"{hf_name}.block_inject_weight.weight", shape)

    def final_weights(self, hidden: int) -> Iterator[Replicated]:
        return self._reading("stream_merge", "model.hyper_connection_mixer", hidden)

    def saved_bytes(self, hidden: int, width: int) -> int:
        """What a connection saves for a token: its norm, gates, and the block's output."""
        return self.count * hidden * (8 + 2 * width) + (hidden + 2 * self.rank) * width

    def _reading(self, name: str, hf_name: str, hidden: int) -> Iterator[Replicated]:
        wide, mix = self.count * hidden, f"{hf_name}.input_mix_weight"
        yield Replicated(f"{name}.norm.weight", f"{hf_name}.hc_norm.weight", (wide,))
        yield Replicated(f"{name}.down", f"{mix}_down.weight", (self.rank, wide))
        yield Replicated(f"{name}.up", f"{mix}_up.weight", (wide, self.rank))


@dataclass(frozen=True)
class SinkhornStreams:
    """DeepSeek-V4's mHC: each block also mixes the streams, by a doubly stochastic matrix."""

    count: int
    iterations: int  # of Sinkhorn's normalisation
    eps: float

    has_norms: ClassVar[bool] = True

    def weights(self, hidden: int, block: Block) -> Iterator[Replicated]:
        prefix = "attn_hc." if block == "attention" else "ffn_hc."
        rows = self.count * (2 + self.count)
        return self._projection(f"{block}_connection", prefix, rows, 3, hidden)

    def final_weights(self, hidden: int) -> Iterator[Replicated]:
        return self._projection("stream_merge", "model.hc_head.hc_", self.count, 1, hidden)

    def saved_bytes(self, hidden: int, width: int) -> int:
        """What a connection saves for a token: the streams, and the block's output."""
        return (self.count + 1) * (hidden + self.count) * width

    def _projection(
        self, name: str, prefix: str, rows: int, groups: int, hidden: int
    ) -> Iterator[Replicated]:
        shapes = {"fn": (rows, self.count * hidden), "base": (rows,), "scale": (groups,)}
        for part, shape in shapes.items():
            yield Replicated(f"{name}.{part}", prefix + part, shape)


Streams = GatedStreams | SinkhornStreams
