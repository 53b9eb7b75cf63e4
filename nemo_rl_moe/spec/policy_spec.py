"""Everything that a rank needs to build its part of the policy."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nemo_rl_moe.config.algorithms import AlgorithmConfig
from nemo_rl_moe.config.backend import BackendFields
from nemo_rl_moe.config.schema.run import Recipe
from nemo_rl_moe.models.choices import key_choices
from nemo_rl_moe.models.model import Model
from nemo_rl_moe.models.modules import adapted_projections
from nemo_rl_moe.spec.batching import balancing, completion_room
from nemo_rl_moe.spec.capacity import CacheSize
from nemo_rl_moe.spec.effective import stated_fields
from nemo_rl_moe.spec.engine import EngineSpec, adapted
from nemo_rl_moe.spec.layout import Layout
from nemo_rl_moe.spec.resolved import ResolvedConfig
from nemo_rl_moe.spec.switches import in_force, replacements
from nemo_rl_moe.usercode.loading import UserCode

CORRECTION = "loss_fn.use_importance_sampling_correction"


def why_the_engine_differs(resolved: ResolvedConfig) -> str | None:
    """Why the engine does not sample from quite the policy, as a clause. None where it does."""
    fields = resolved.fields
    if not resolved.algorithm.generates:
        return None
    if resolved.engine.fp8:
        return f"{resolved.engine.name} samples from FP8 weights"
    is_quantised = fields.num_moe_experts and fields.moe_expert_precision
    if is_quantised and not resolved.engine.uses_megatron_model:
        return f"{resolved.engine.name} samples from unquantised experts"
    is_merged = adapted(resolved).keys() - resolved.engine.unmerged
    if is_merged and fields.params_dtype != "float32":
        return f"merging the adapter in {fields.params_dtype} rounds its small changes away"
    return resolved.engine.rounds_attention


def settings_with_correction(resolved: ResolvedConfig) -> Recipe:
    """The recipe's settings, with the correction on where it is needed and not stated."""
    if resolved.stated(CORRECTION) or not why_the_engine_differs(resolved):
        return resolved.settings
    settings = resolved.settings.copy()
    settings["loss_fn"] = settings["loss_fn"].copy()
    settings["loss_fn"]["use_importance_sampling_correction"] = True
    return settings


@dataclass(frozen=True)
class Schedule:
    """The unit and length of the learning-rate and weight-decay schedules."""

    tick: str  # `rollout` or `optimizer_step`
    length: int  # of the run, in ticks


@dataclass(frozen=True)
class PolicySpec:
    """The resolved values that the driver sends to each rank, so that it can build its model."""

    settings: Recipe
    algorithm: AlgorithmConfig
    fields: BackendFields  # the resolved values, with the switches that cannot act turned off
    written: frozenset[str]  # the fields that ranks write; the others keep their defaults
    model: Model
    layout: Layout
    cache_size: CacheSize
    weights: Path | None  # None draws them at random
    schedule: Schedule
    longest_completion: int  # of one turn
    longest_episode: int
    stop_tokens: frozenset[int]
    bucket_bytes: int
    engine: EngineSpec
    tokenizer: Any = None  # a tokenizers.Tokenizer, where there are stop strings to find
    hf_config: Mapping[str, Any] | None = None  # for an engine that builds its own model
    has_turns: bool = False  # a source has tools or an environment
    needs_reference: bool = False
    custom_loss: UserCode | None = None
    gathered_layers: tuple[int, ...] = ()  # by stage, as `plan` has them
    trains: bool = True  # false for a frozen role, and on the ranks of a non-colocated engine

    @classmethod
    def of(
        cls,
        resolved: ResolvedConfig,
        weights: Path | None,
        schedule: Schedule,
        stop_tokens: frozenset[int],
    ) -> "PolicySpec":
        return cls(
            settings=settings_with_correction(resolved),
            algorithm=resolved.algorithm,
            fields=in_force(resolved.fields, resolved.layout),
            written=frozenset(
                {*stated_fields(resolved.backend), *replacements(resolved.fields, resolved.layout)}
            ),
            model=resolved.model,
            layout=resolved.layout,
            cache_size=resolved.cache_size,
            weights=weights,
            schedule=schedule,
            longest_completion=resolved.longest_completion,
            longest_episode=resolved.longest_episode,
            stop_tokens=stop_tokens,
            bucket_bytes=resolved.bucket_bytes,
            engine=resolved.engine,
            has_turns=resolved.has_turns,
            needs_reference=bool(resolved.algorithm.kl_penalty),
            trains=resolved.algorithm.trains,
        )

    def arguments(self, prefix: str = "") -> dict[str, Any]:
        """The fields to set on TransformerConfig, or on the `optimizer.` or `ddp.` config."""
        return {
            name.removeprefix(prefix): self.fields.values[name]
            for name in self.written
            if name.startswith(prefix) and "." not in name.removeprefix(prefix)
        }

    def room_for(self, prompt_tokens: int, wanted: int | None = None) -> int:
        """The most tokens in a completion of such a prompt."""
        room = completion_room(self.settings, prompt_tokens, self.longest_completion)
        return min(room, wanted or room)

    @property
    def loss_needs_an_advantage(self) -> bool:
        """Whether the loss has only the advantage term, so an advantage of 0 gives no gradient."""
        other_terms = (
            self.needs_reference,
            self.custom_loss,
            self.settings["loss_fn"]["entropy_coeff"],
            self.balancing,
            self.fields.moe_z_loss_coeff,
            self.fields.mtp.num_layers,
        )
        return not any(other_terms)

    @property
    def held_mtp_layers(self) -> int:
        return self.engine.held_mtp_layers(self.fields)

    @property
    def awaits_weights(self) -> bool:
        """Whether these ranks are a non-colocated engine's, which get the policy's weights."""
        return self.algorithm.trains and not self.trains

    @property
    def keeps_its_base(self) -> bool:
        """Whether training changes nothing but adapters that the engine takes unmerged."""
        peft, fields = self.settings["policy"]["megatron_cfg"]["peft"], self.fields
        moves_bias = fields.moe_router_enable_expert_bias and fields.moe_router_bias_update_rate
        if moves_bias or not self.engine.unmerged:
            return False
        return adapted_projections(self.model.layers(fields), peft) <= self.engine.unmerged

    @property
    def has_indexers(self) -> bool:
        return bool(key_choices(self.model.layers(self.fields)))

    @property
    def replays_routes(self) -> bool:
        replay = self.settings["policy"]["router_replay"]["enabled"]
        return replay and bool(self.fields.num_moe_experts)

    @property
    def token_multiple(self) -> int:
        return self.layout.tp if self.fields.sequence_parallel else 1

    @property
    def experts_span_ranks(self) -> bool:
        """Whether experts span ranks, so that a forward pass needs the peers to run one too."""
        return self._tokens_travel or self.fields.moe_shard_expert_weights

    @property
    def _tokens_travel(self) -> bool:
        return bool(self.fields.num_moe_experts) and self.layout.ep * self.layout.etp > 1

    @property
    def can_dispatch_in_fixed_shapes(self) -> bool:
        fields = self.fields
        return self._tokens_travel and fields.moe_grouped_gemm and not fields.moe_expert_precision

    @property
    def needs_equal_lengths(self) -> bool:
        return self._tokens_travel and self.fields.moe_token_dispatcher_type == "allgather"

    @property
    def balancing(self) -> str | None:
        return balancing(self.fields)
