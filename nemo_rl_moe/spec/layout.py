"""How ranks are arranged: their parallel sizes, and which of them train and which generate."""

from collections.abc import Sequence
from dataclasses import dataclass

from nemo_rl_moe.config.algorithms import Resources
from nemo_rl_moe.config.backend import BackendFields
from nemo_rl_moe.config.schema.run import Recipe

FIELDS = {
    "tp": "tensor_model_parallel_size",
    "cp": "context_parallel_size",
    "pp": "pipeline_model_parallel_size",
    "ep": "expert_model_parallel_size",
    "etp": "expert_tensor_parallel_size",
}
ENDS = ("num_layers_in_first_pipeline_stage", "num_layers_in_last_pipeline_stage")
_LARGEST_SIZE = 4096  # the largest that is proposed, so an absurd recipe is still checked fast


@dataclass(frozen=True)
class Layout:
    """A model's parallel sizes. Megatron numbers ranks with TP fastest, then CP, DP and PP."""

    ranks: int
    tp: int = 1
    cp: int = 1
    pp: int = 1
    ep: int = 1
    etp: int = 1

    @classmethod
    def of(cls, ranks: int, fields: BackendFields) -> "Layout":
        return cls(ranks, **{short: fields.values[name] for short, name in FIELDS.items()})

    @property
    def dp(self) -> int:
        return self.ranks // (self.tp * self.cp * self.pp)

    @property
    def edp(self) -> int:
        """Copies of each expert."""
        return self.ranks // (self.etp * self.ep * self.pp)

    @property
    def divides_its_ranks(self) -> bool:
        grids = (self.tp * self.cp * self.pp, self.etp * self.ep * self.pp)
        return not any(self.ranks % size for size in grids)

    @property
    def expert_groups(self) -> list[range]:
        """Ranks that between them hold one copy of a stage's experts."""
        size = self.etp * self.ep
        return [range(first, first + size) for first in range(0, self.ranks, size)]

    @property
    def expert_copies(self) -> list[range]:
        """Ranks that hold the same experts."""
        size, stage = self.etp * self.ep, self.ranks // self.pp
        return [
            range(first + at, first + stage, size)
            for first in range(0, self.ranks, stage)
            for at in range(size)
        ]

    @property
    def replicas(self) -> int:
        """The number of model replicas in generation, where each CP rank counts as another."""
        return self.dp * self.cp

    def replica_of(self, rank: int) -> int:
        return rank // self.tp % self.replicas

    def dp_of(self, rank: int) -> int:
        return self.replica_of(rank) // self.cp

    def overrides(self) -> list[str]:
        sizes = [
            f"policy.megatron_cfg.{name}={getattr(self, short)}" for short, name in FIELDS.items()
        ]
        return ["cluster.num_nodes=1", f"cluster.gpus_per_node={self.ranks}", *sizes]

    def __str__(self) -> str:
        sizes = [
            f"{name.upper()}{size}" for name in ("dp", *FIELDS) if (size := getattr(self, name)) > 1
        ]
        return f"{self.ranks} ranks ({' '.join(sizes)})" if sizes else "1 rank"


def layers_at_once(stages: int) -> int:
    """How many layers a weight update sends together, each from another pipeline stage.

    More would keep more links busy, but vLLM holds a second copy of each layer that it is loading.
    """
    return min(max(stages, 1), 6)


def divisors(number: int, most: int = _LARGEST_SIZE) -> list[int]:
    return [size for size in range(1, min(number, most, _LARGEST_SIZE) + 1) if number % size == 0]


def stage_sizes(layers: int, stages: int, first: int | None, last: int | None) -> list[int] | None:
    """Layers in each pipeline stage, or None where Megatron cannot split them so."""
    ends = [size for size in (first, last) if size is not None]
    rest, middle = layers - sum(ends), stages - len(ends)
    if middle < 0 or (rest != 0 if middle == 0 else rest <= 0 or rest % middle):
        return None
    return [size for size in (first, *[rest // max(middle, 1)] * middle, last) if size is not None]


def even_split(layers: int, stages: int) -> tuple[int | None, int | None]:
    """The first and last stage's sizes that leave the largest stage smallest.

    The last also holds the logits. Both are None where the stages are equal, or too many.
    """
    if layers % stages == 0 or stages > layers:
        return None, None
    options = []
    for middle in range(1, layers // stages + 2):
        ends = layers - middle * (stages - 2)
        if ends >= 2 and (sizes := stage_sizes(layers, stages, ends - ends // 2, ends // 2)):
            options.append((max(sizes), sizes[0], sizes[-1]))
    return min(options)[1:]


@dataclass(frozen=True)
class Pool:
    nodes: int
    per_node: int

    @property
    def ranks(self) -> int:
        return self.nodes * self.per_node

    def without(self, others: "Sequence[Pool]") -> "Pool":
        """What is left when `others` have taken their nodes, or their GPUs of the only node."""
        if self.nodes == 1:
            return Pool(1, self.per_node - sum(each.per_node for each in others))
        return Pool(self.nodes - sum(each.nodes for each in others), self.per_node)

    def __str__(self) -> str:
        return f"{self.nodes} {'node' if self.nodes == 1 else 'nodes'} x {self.per_node}"


@dataclass(frozen=True)
class Placement:
    """The ranks that the policy gets, and those of a non-colocated engine and of roles."""

    policy: Pool
    non_colocated: Pool | None = None  # the engine's own ranks
    roles: tuple[Pool, ...] = ()  # of the roles that have their own, in the roles' order

    @classmethod
    def of(cls, settings: Recipe, of_roles: Sequence[Resources] = ()) -> "Placement":
        """Give the roles their resources, and then the engine `colocated.resources`.

        Each takes whole nodes, or GPUs of the only node. A split that leaves a side empty counts
        as none, and `check` refuses it.
        """
        cluster = Pool(settings["cluster"]["num_nodes"], settings["cluster"]["gpus_per_node"])
        roles = tuple(Pool(each.nodes or 1, each.per_node or cluster.per_node) for each in of_roles)
        if (whole := cluster.without(roles)).ranks <= 0:
            whole, roles = cluster, ()
        colocated = settings["policy"]["generation"]["colocated"]
        if colocated["enabled"]:
            return cls(whole, None, roles)
        asked = colocated["resources"]
        if whole.nodes == 1:
            engine = Pool(1, asked["gpus_per_node"] or 0)
        else:
            engine = Pool(asked["num_nodes"] or 0, whole.per_node)
        policy = whole.without([engine])
        is_split = policy.ranks > 0 and engine.ranks > 0
        return cls(policy, engine, roles) if is_split else cls(whole, None, roles)

    @property
    def generation(self) -> Pool:
        return self.non_colocated or self.policy

    @property
    def ranks(self) -> int:
        return sum(pool.ranks for pool in (self.policy, self.non_colocated, *self.roles) if pool)
