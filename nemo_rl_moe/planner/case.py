"""What an estimate is made from: a recipe in one layout, with assumed sequence lengths."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from nemo_rl_moe.config.algorithms import AlgorithmConfig
from nemo_rl_moe.config.backend import BackendFields
from nemo_rl_moe.config.roles import RoleRecipe
from nemo_rl_moe.config.schema.run import Recipe
from nemo_rl_moe.models.layers import LayerSpec
from nemo_rl_moe.models.mixers import Attention
from nemo_rl_moe.models.model import Model
from nemo_rl_moe.models.modules import adapted_linears
from nemo_rl_moe.planner.engine import EngineEstimate
from nemo_rl_moe.spec.batching import KEYS_PER_TOKEN, microbatch_tokens, shares_prompts
from nemo_rl_moe.spec.capacity import CacheSize
from nemo_rl_moe.spec.engine import EngineSpec
from nemo_rl_moe.spec.layout import Layout, Pool
from nemo_rl_moe.spec.resolved import ResolvedConfig
from nemo_rl_moe.spec.switches import in_force

IMBALANCE = 1.25


@dataclass(frozen=True, eq=False)
class LayerKind:
    """A layer with its adapters. Equal layers share one object, which is quick to count by."""

    spec: LayerSpec
    adapted: frozenset[str]  # projections that have LoRA, such as mlp.experts.linear_fc1


def _layer_kinds(resolved: ResolvedConfig) -> list[LayerKind]:
    peft = resolved.settings["policy"]["megatron_cfg"]["peft"]
    keys = [
        (layer, frozenset(linear.name for linear in adapted_linears(index, layer, peft)))
        for index, layer in enumerate(resolved.layers)
    ]
    kinds = {key: LayerKind(*key) for key in keys}
    return [kinds[key] for key in keys]


def _bucket(resolved: ResolvedConfig) -> int:
    """Bytes of the buffer that a weight update goes through, which holds two rounds.

    A round has half of `bucket_bytes`, or one larger tensor.
    """
    if not resolved.bucket_bytes:
        return 0
    linears = (linear for layer in set(resolved.layers) for linear in layer.linears)
    tensors = [math.prod(s) for each in linears for _, s in replace(each, experts=0).hf_shapes()]
    tables = (table for layer in set(resolved.layers) for table in layer.tables)
    tensors += [table.shard_rows * table.shape[1] for table in tables]
    largest = max(resolved.model.vocab_size * resolved.fields.hidden_size, *tensors)
    return max(
        resolved.bucket_bytes,
        largest * (2 if resolved.fields.bf16 else 4) + resolved.bucket_bytes // 2,
    )


@dataclass(frozen=True)
class MicrobatchShape:
    """The size of the largest microbatch, on one context-parallel rank."""

    count: int  # microbatches in an optimizer step
    tokens: float
    keys: float  # that attention gathers: a shared prompt's once for each completion
    loss_tokens: float
    # Pairs of a query and a key: in the completions, and with the prompts.
    score_counts: tuple[float, float]


@dataclass(frozen=True)
class Case:
    """The inputs of an estimate: a recipe in one layout, with assumed sequence lengths."""

    settings: Recipe
    algorithm: AlgorithmConfig
    model: Model
    fields: BackendFields
    layout: Layout
    stages: Sequence[int]
    layers: Sequence[LayerKind]
    prompt: int
    completion: int
    imbalance: float  # the rows on a group's busiest rank, over the mean
    rollout: int  # sequences in a step
    batch: int  # sequences in an optimizer step
    engine: EngineSpec
    non_colocated: Pool | None = None  # the engine's own ranks
    engine_case: "Case | None" = None  # the Megatron model on those ranks, if they build one
    bucket: int = 0  # 0 where no weights are transferred
    has_turns: bool = False
    has_agents: bool = False  # their episodes may branch
    roles: dict[str, "Case"] = field(default_factory=dict)  # the other models, by name
    as_role: RoleRecipe | None = None  # if this is one of those

    @classmethod
    def of(
        cls,
        resolved: ResolvedConfig,
        prompt: int | None = None,
        completion: int | None = None,
        imbalance: float = IMBALANCE,
    ) -> "Case":
        """Build a recipe's case. By default, every sequence is as long as the recipe allows."""
        total = resolved.longest_sequence
        assumed = resolved.get("data.max_input_seq_length") or total
        assumed = min(assumed, max(total - resolved.longest_episode, total // 8))
        prompt = max(min(prompt or assumed, total - 1), 1)
        completion = max(min(completion or total, resolved.longest_episode, total - prompt), 1)
        fields = in_force(resolved.fields, resolved.layout)
        engine = resolved.engine_config
        return cls(
            resolved.settings,
            resolved.algorithm,
            resolved.model,
            fields,
            resolved.layout,
            resolved.stages or [],
            _layer_kinds(resolved),
            prompt,
            completion,
            imbalance,
            rollout=resolved.rollout_size,
            batch=resolved.batch_size,
            engine=resolved.engine,
            non_colocated=resolved.placement.non_colocated,
            engine_case=cls.of(engine, prompt, completion, imbalance) if engine else None,
            bucket=_bucket(resolved),
            has_turns=resolved.has_turns,
            has_agents=resolved.has_agents,
            roles={
                name: cls.of(role, prompt, completion, imbalance)
                for name, role in resolved.roles.items()
                if role.source
            },
            as_role=resolved.as_role if resolved.is_a_role else None,
        )

    @property
    def has_own_ranks(self) -> bool:
        """Whether it is a role that does not share the policy's GPUs."""
        return bool(self.as_role and self.as_role.role.resources)

    @property
    def guests(self) -> dict[str, "Case"]:
        """The roles that take turns with the policy on its GPUs."""
        return {name: role for name, role in self.roles.items() if not role.has_own_ranks}

    @property
    def separate_roles(self) -> dict[str, "Case"]:
        return {name: role for name, role in self.roles.items() if role.has_own_ranks}

    @cached_property
    def generation(self) -> EngineEstimate:
        estimate: EngineEstimate = self.engine.load("memory").ESTIMATE(self)
        return estimate

    @property
    def generates(self) -> bool:
        """Whether the engine runs on these ranks' own model."""
        return self.engine.shares_model and self.algorithm.generates

    @property
    def has_reference(self) -> bool:
        """Whether the loss needs a reference model. A custom loss is assumed to need one."""
        return bool(self.algorithm.kl_penalty or self.settings["loss_fn"]["custom"])

    @property
    def sends_changes_only(self) -> bool:
        """Whether both sides keep the last weight update in host memory, for a sparse transport."""
        return self.engine.gets_changes_only(self.settings)

    @property
    def engine_sleeps(self) -> bool:
        return self.engine.sleeps_on(self.settings["cluster"]["device"])

    @property
    def generation_ranks(self) -> int:
        return self.non_colocated.ranks if self.non_colocated else self.layout.ranks

    @property
    def width(self) -> int:
        """Bytes of a weight or an activation."""
        return 2 if self.fields.bf16 else 4

    @property
    def on_cpu(self) -> bool:
        return self.settings["cluster"]["device"] == "cpu"

    @property
    def lora_rank(self) -> int:
        """LoRA's rank, or 0 if every weight trains."""
        peft = self.settings["policy"]["megatron_cfg"]["peft"]
        return peft["dim"] if peft["enabled"] else 0

    @property
    def group(self) -> int:
        return self.algorithm.sequences_per_row

    @cached_property
    def mtp_blocks(self) -> list[LayerKind]:
        """The blocks of one multi-token-prediction layer, if the last stage holds any."""
        blocks = self.model.mtp_blocks(self.fields) if self.held_mtp_layers else []
        return [LayerKind(block, frozenset()) for block in blocks]

    @property
    def held_mtp_layers(self) -> int:
        return self.engine.held_mtp_layers(self.fields) if self.model.mtp else 0

    def stage_layers(self, stage: int) -> Sequence[LayerKind]:
        first = sum(self.stages[:stage])
        return self.layers[first : first + self.stages[stage]]

    def stage_kinds(self, stage: int) -> Counter[LayerKind]:
        return Counter(self.stage_layers(stage))

    @property
    def longest(self) -> int:
        return self.settings["policy"]["max_total_sequence_length"]

    def window(self, mixer: Attention) -> int:
        return mixer.window_within(self.longest)

    @cached_property
    def full_attention(self) -> list[Attention]:
        """The attention of each layer that has no sliding window."""
        mixers = (kind.spec.mixer for kind in self.layers)
        return [each for each in mixers if isinstance(each, Attention) and not self.window(each)]

    def cache_size(self, layers: Sequence[LayerKind]) -> CacheSize:
        return CacheSize.of((kind.spec for kind in layers), self.fields, self.longest)

    @cached_property
    def largest_cache_size(self) -> CacheSize:
        specs = [kind.spec for kind in self.layers]
        return CacheSize.of_largest_stage(specs, self.stages, self.fields, self.longest)

    @cached_property
    def microbatch(self) -> MicrobatchShape:
        policy = self.settings["policy"]
        prompt, cp = self.prompt, self.layout.cp
        own = self.completion - 1  # the last token is never an input
        whole, packing = (
            self.algorithm.batch_unit,
            policy["sequence_packing"],
        )  # a pair is never cut
        sequences = math.ceil(self.batch / whole / self.layout.dp) * whole
        limit = microbatch_tokens(self.settings)
        most = (
            (limit - prompt) // max(own, 1)
            if packing["enabled"]
            else policy["train_micro_batch_size"] * whole
        )
        is_shared = shares_prompts(self.settings, self.fields)
        together = max(min(self.group, sequences, most), whole) if is_shared else 1
        unit = prompt + together * own  # a prompt, and the completions that share it
        all_units = sequences / together
        fitting = limit / unit if packing["enabled"] else most / together
        units = min(all_units, max(fitting, whole / together))
        mine, pairs = units / cp, together * own * (prompt + own)
        # However context parallelism cuts a sequence, each of a rank's two chunks gathers the keys
        # before it.
        earlier_keys = min(prompt + own, unit * units * (1 - 0.5 / cp)) if cp > 1 else 0
        keys = prompt + together * (prompt + own)
        if self.has_agents and is_shared:
            keys = KEYS_PER_TOKEN * unit
        return MicrobatchShape(
            count=math.ceil(all_units / units),
            tokens=mine * unit,
            keys=mine * keys + earlier_keys,
            loss_tokens=mine * together * self.completion,
            score_counts=(mine * pairs, mine * (pairs + prompt**2)),
        )
