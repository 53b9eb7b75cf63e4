"""How ranks are arranged."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

FIELDS = {
    "tp": "tensor_model_parallel_size",
    "cp": "context_parallel_size",
    "pp": "pipeline_model_parallel_size",
    "ep": "expert_model_parallel_size",
    "etp": "expert_tensor_parallel_size",
}


@dataclass(frozen=True)
class Layout:
    """Megatron numbers ranks with TP changing fastest, then CP, DP and PP."""

    ranks: int
    tp: int = 1
    cp: int = 1
    pp: int = 1
    ep: int = 1
    etp: int = 1

    @classmethod
    def of(cls, ranks: int, fields: Mapping[str, Any]) -> "Layout":
        return cls(ranks, **{short: fields[name] for short, name in FIELDS.items()})

    @property
    def dp(self) -> int:
        return self.ranks // (self.tp * self.cp * self.pp)

    @property
    def edp(self) -> int:
        """Copies of each expert."""
        return self.ranks // (self.etp * self.ep * self.pp)

    @property
    def expert_groups(self) -> list[range]:
        """Ranks that between them hold one copy of a stage's experts."""
        size = self.etp * self.ep
        return [range(first, first + size) for first in range(0, self.ranks, size)]

    @property
    def expert_copies(self) -> list[range]:
        """Ranks that hold the same experts."""
        size, stage = self.etp * self.ep, self.ranks // self.pp
        return [range(first + at, first + stage, size) for first in range(0, self.ranks, stage) for at in range(size)]

    @property
    def replicas(self) -> int:
        """Generation has no use for CP, so there a CP rank is one more copy of the model."""
        return self.dp * self.cp

    def replica_of(self, rank: int) -> int:
        return rank // self.tp % self.replicas

    def dp_of(self, rank: int) -> int:
        return self.replica_of(rank) // self.cp

    def overrides(self) -> list[str]:
        sizes = [f"policy.megatron_cfg.{name}={getattr(self, short)}" for short, name in FIELDS.items()]
        return ["cluster.num_nodes=1", f"cluster.gpus_per_node={self.ranks}", *sizes]

    def __str__(self) -> str:
        sizes = [f"{name.upper()}{size}" for name in ("dp", *FIELDS) if (size := getattr(self, name)) > 1]
        return f"{self.ranks} ranks ({' '.join(sizes)})" if sizes else "1 rank"


def stage_sizes(layers: int, stages: int, first: int | None, last: int | None) -> list[int] | None:
    """Layers in each pipeline stage, or None where Megatron cannot split them so."""
    ends = [size for size in (first, last) if size is not None]
    rest, middle = layers - sum(ends), stages - len(ends)
    if middle < 0 or (rest != 0 if middle == 0 else rest <= 0 or rest % middle):
        return None
    return [size for size in (first, *[rest // max(middle, 1)] * middle, last) if size is not None]


def cache_bytes_per_token(fields: Mapping[str, Any], layers: int) -> int:
    """Keys and values of `layers` layers on one rank."""
    heads = max(fields["num_query_groups"] // fields["tensor_model_parallel_size"], 1)
    width = 2 * fields["kv_channels"]
    if fields["multi_latent_attention"]:
        width = fields["qk_head_dim"] + fields["qk_pos_emb_head_dim"] + fields["v_head_dim"]
    return layers * heads * width * (2 if fields["bf16"] else 4)
