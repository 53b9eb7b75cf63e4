"""The built-in engine's spec. Non-colocated, it runs the policy's recipe in a layout of its own."""

from dataclasses import dataclass
from typing import Any

from nemo_rl_moe.config.inactive import COLOCATED, ENGINE
from nemo_rl_moe.config.validation import show
from nemo_rl_moe.models.fp8 import Fp8
from nemo_rl_moe.spec.effective import CFG
from nemo_rl_moe.spec.engine import ENGINE_FIELDS, EngineSpec, adapted
from nemo_rl_moe.spec.layout import ENDS, FIELDS, Layout, even_split
from nemo_rl_moe.spec.resolved import ResolvedConfig


@dataclass(frozen=True)
class BuiltInSpec(EngineSpec):
    name = "the built-in engine"
    section = ENGINE
    uses_megatron_model = True
    mismatch_advice = (
        f"With {COLOCATED}=true and without {ENGINE}.precision, it samples from the policy's own "
        "weights."
    )

    layout: Layout

    @classmethod
    def of(cls, resolved: ResolvedConfig) -> "BuiltInSpec":
        return cls(
            layout=(resolved.engine_config or resolved).layout,
            colocated=not resolved.engine_config,
            dtype=resolved.fields.params_dtype,
            max_model_len=resolved.get("policy.max_total_sequence_length"),
            fp8=Fp8.of(resolved.get(ENGINE)),
            unmerged=frozenset(() if resolved.engine_config else adapted(resolved)),
        )

    @classmethod
    def own_overrides(cls, resolved: ResolvedConfig) -> list[str] | None:
        pool, policy = resolved.placement.non_colocated, resolved.fields
        if pool is None:
            return None
        section: Any = resolved.settings["policy"]["generation"]["mcore_generation_config"]
        stated = {name: section[name] for name in ENGINE_FIELDS if section.get(name) is not None}
        tp, pp = (stated.get(FIELDS[short], policy.values[FIELDS[short]]) for short in ("tp", "pp"))
        values: dict[str, Any] = {
            "peft.enabled": False,  # adapters arrive merged
            "moe_shard_expert_weights": False,
            "context_parallel_size": 1,
            "sequence_parallel": tp > 1
            and (policy.sequence_parallel or policy.num_moe_experts > 0),
        }
        if pp != policy.pipeline_model_parallel_size:  # the policy's ends belong to its own stages
            states_an_end = any(name in stated for name in ENDS)
            ends = (None, None) if states_an_end else even_split(policy.num_layers, pp)
            values |= dict(zip(ENDS, ends, strict=True))
        return [
            f"cluster.num_nodes={pool.nodes}",
            f"cluster.gpus_per_node={pool.per_node}",
            f"{COLOCATED}=true",
            *(f"{CFG}.{name}={show(value)}" for name, value in (values | stated).items()),
        ]

    def replica_of(self, rank: int) -> int:
        return self.layout.replica_of(rank)

    def without_merging(self, resolved: ResolvedConfig) -> str:
        return f"{COLOCATED}=true"

    def placement_clause(self) -> str:
        return "" if self.colocated else f", with non-colocated generation on {self.layout}"

    def start_clause(self) -> str:
        where = "the policy's ranks" if self.colocated else f"{self.layout} of its own"
        return f"on {where}{', with emulated FP8 weights' if self.fp8 else ''}"


SPEC = BuiltInSpec
