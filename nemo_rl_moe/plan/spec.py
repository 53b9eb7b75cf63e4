"""Everything that a rank needs to build its part of the policy."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nemo_rl_moe.config.schema.run import Recipe
from nemo_rl_moe.models.model import Model
from nemo_rl_moe.plan.layout import Layout


@dataclass(frozen=True)
class PolicySpec:
    settings: Recipe
    fields: Mapping[str, Any]  # effective backend values, with the switches that cannot act turned off
    model: Model
    layout: Layout
    largest_stage: int  # in layers
    weights: Path | None  # None draws them at random
    optimizer_steps: int
    longest_completion: int
    stop_tokens: frozenset[int]
    tokenizer: Any = None  # a tokenizers.Tokenizer, where there are stop strings to find

    @property
    def token_multiple(self) -> int:
        return self.layout.tp if self.fields["sequence_parallel"] else 1

    @property
    def experts_span_ranks(self) -> bool:
        """Then one rank's forward pass needs its peers to run one too."""
        return self._tokens_travel or self.fields["moe_shard_expert_weights"]

    @property
    def _tokens_travel(self) -> bool:
        return bool(self.fields["num_moe_experts"]) and self.layout.ep * self.layout.etp > 1

    @property
    def needs_equal_lengths(self) -> bool:
        return self._tokens_travel and self.fields["moe_token_dispatcher_type"] == "allgather"

    @property
    def balancing(self) -> str | None:
        """What the auxiliary loss is taken over, `sequence` or `step`, where there is one."""
        kind = self.fields["moe_router_load_balancing_type"]
        if not self.fields["num_moe_experts"] or kind == "none" or not self.fields["moe_aux_loss_coeff"]:
            return None
        return "sequence" if kind == "seq_aux_loss" else "step"
