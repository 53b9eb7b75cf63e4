"""Megatron's router, with replay, load counts, and auxiliary losses independent of the layout."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core.transformer.moe.moe_utils import (
    MoEAuxLossAutoScaler,
    topk_routing_with_score_function,
)
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor

from nemo_rl_moe.models.mlps import SQRT_SOFTPLUS
from nemo_rl_moe.types import Totals


@dataclass
class RouterStats:
    """The statistics that this rank's routers accumulate over one optimizer step."""

    load: Tensor  # [layer, expert]
    sums: Tensor  # [tokens compared with the rollout's routes, tokens that differ, auxiliary loss]
    choices: Tensor  # of indexers: [choices compared with the rollout's, whose hashes differ]

    @classmethod
    def empty(cls, config: Any, device: torch.device) -> "RouterStats":
        load = torch.zeros(
            config.num_layers, config.num_moe_experts or 0, dtype=torch.float64, device=device
        )
        return cls(load, load.new_zeros(3), load.new_zeros(2))


@dataclass
class Routing:
    """What the routers need to know about the tokens of one forward pass on this rank."""

    chosen: dict[int, Tensor] | None = None  # if given, receives each layer's [token, top-k]
    rollout: Tensor | None = None  # the experts chosen in the rollout: [token, layer, top-k]
    replay: bool = False
    tokens: Tensor = field(default_factory=Tensor)  # their ids, which `PolicyModel.forward` sets
    # [token]: the number of sequences that share the token; 0 for padding.
    weights: Tensor = field(default_factory=Tensor)
    # [token]: of those sequences, how many have their routes in `rollout`.
    recorded: Tensor = field(default_factory=Tensor)
    tally: RouterStats | None = None
    totals: Totals | None = None  # set only in the pass that computes gradients
    # [layer, expert]: the whole step's load, for the global load-balancing loss.
    step_load: Tensor | None = None
    # [token]: each token's sequence index, for the per-sequence load-balancing loss.
    sequences: Tensor | None = None
    sequence_count: int = 0
    loss_scale: float = 1.0  # of the auxiliary losses, for a layer that runs several times
    kept: dict[tuple[int, str], Any] | None = None  # what `Router.once` saved, by (layer, name)


@dataclass
class RoutingSlot:
    """Holds the current `Routing` for all of a model's routers, as Megatron passes only logits."""

    current: Routing = field(default_factory=Routing)


def unchanged(scores: Tensor) -> Tensor:
    return scores


def _sqrt_softplus(logits: Tensor) -> Tensor:
    # Far below the limit softplus rounds to 0, where the root's gradient is infinite.
    return F.softplus(logits.float().clamp(min=-80)).sqrt()


_SCORES: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda logits: logits.softmax(dim=1),
    "sigmoid": torch.sigmoid,
    SQRT_SOFTPLUS: _sqrt_softplus,
}


class Router(TopKRouter):
    """Megatron's top-k router, extended with what the current `Routing` asks for."""

    slot: RoutingSlot
    # A hook on the scores that select experts. `rehearse` substitutes its reference run's scores.
    scores_for_choice: Callable[[Tensor], Tensor] = staticmethod(unchanged)
    chosen: Tensor  # [token, top-k], of the latest call
    # True if the dispatcher takes weights and expert indices as [token, top-k]. Megatron's
    # dispatchers take dense weights and a routing map, both [token, expert].
    is_compact = False
    # [vocabulary, top-k]: set in a hash router, which looks up each token's experts by its id.
    table: Tensor

    def routing(self, logits: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
        routing = self.slot.current
        logits = logits.view(-1, self.config.num_moe_experts)
        probs, routed = self.top_k(logits) if self.is_compact else self._by_expert(logits)
        if routing.tally is not None:
            experts, weights = (
                self.chosen.flatten(),
                routing.weights[:, None].expand_as(self.chosen),
            )
            counts = [routing.tally.load[self.layer_number - 1]]
            if self.enable_expert_bias:
                # Megatron moves the bias by these counts once the gradients are reduced.
                counts.append(self.local_tokens_per_expert)
            for load in counts:  # the counts are integers, so summation order does not matter
                load.scatter_add_(0, experts, weights.to(load.dtype).flatten())
        loss = None if routing.totals is None else self._auxiliary_loss(logits, routing)
        if loss is not None:
            probs = MoEAuxLossAutoScaler.apply(probs, loss)
            if routing.tally is not None:
                routing.tally.sums[2] += loss.detach()
        return probs, routed

    def top_k(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Return each token's routing weights and expert indices, both [token, top-k]."""
        config = self.config
        is_scaled = config.moe_router_pre_softmax or config.moe_router_topk_scaling_factor
        if is_scaled or config.moe_router_score_function != "softmax":
            return self._by_expert(logits)[0].gather(1, self.chosen), self.chosen
        best, chosen = self.get_replay_topk(logits, config.moe_router_topk)
        return best.softmax(1), chosen

    def _by_expert(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        config = self.config
        if self.score_function == SQRT_SOFTPLUS:
            return self._by_sqrt_softplus(logits)
        return topk_routing_with_score_function(
            logits,
            config.moe_router_topk,
            use_pre_softmax=config.moe_router_pre_softmax,
            scaling_factor=config.moe_router_topk_scaling_factor,
            score_function=config.moe_router_score_function,
            expert_bias=self.expert_bias,
            router_replay=self,
        )

    def _by_sqrt_softplus(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Route as a sigmoid router does, with a score that megatron-core 0.16 lacks."""
        scores = _sqrt_softplus(logits)
        biased = scores if self.expert_bias is None else scores + self.expert_bias
        _, chosen = self.get_replay_topk(biased, self.config.moe_router_topk)
        weights = scores.gather(1, chosen)
        weights = weights / (weights.sum(dim=1, keepdim=True) + 1e-20)
        weights = weights * (self.config.moe_router_topk_scaling_factor or 1.0)
        routed = torch.zeros_like(logits, dtype=torch.bool).scatter_(1, chosen, True)
        return torch.zeros_like(logits).scatter(1, chosen, weights.to(logits.dtype)), routed

    def once(self, name: str, compute: Callable[[], Any]) -> Any:
        """Compute a value once per forward pass, and reuse it when that pass is recomputed."""
        kept, key = self.slot.current.kept, (self.layer_number, name)
        if kept is None:
            return compute()
        if key not in kept:
            kept[key] = compute()
        return kept[key]

    def get_replay_topk(
        self, scores: Tensor, topk: int, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        """Choose the top-k experts. Megatron calls this through its router replay interface.

        Under replay the weights still come from `scores`, so the router trains.
        """
        if hasattr(self, "table"):
            return self._looked_up(scores)
        deciding = self._within_best_groups(self.scores_for_choice(scores))
        best, chosen = deciding.topk(topk, dim=1)
        self.chosen = self.once("chosen", lambda: self._replayed(chosen))
        if self.chosen is not chosen or deciding is not scores:
            best = scores.gather(1, self.chosen)
        return best, self.chosen

    def _looked_up(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Take the experts from the table. A rollout cannot differ, so nothing is replayed."""
        routing = self.slot.current
        self.chosen = self.table.index_select(0, routing.tokens)
        if routing.chosen is not None:
            routing.chosen[self.layer_number - 1] = self.chosen
        return scores.gather(1, self.chosen), self.chosen

    def _replayed(self, chosen: Tensor) -> Tensor:
        """Record the router's own choice, and return the rollout's instead under replay."""
        routing, layer = self.slot.current, self.layer_number - 1
        if routing.chosen is not None:
            routing.chosen[layer] = chosen
        if routing.rollout is not None:
            earlier = routing.rollout[:, layer].long()
            if routing.tally is not None:
                differs = (chosen.sort(dim=1).values != earlier.sort(dim=1).values).any(dim=1)
                routing.tally.sums[:2] += torch.stack(
                    [routing.recorded.sum(), (routing.recorded * differs).sum()]
                )
            if routing.replay:
                chosen = torch.where(routing.recorded[:, None] > 0, earlier, chosen)
        return chosen

    def _within_best_groups(self, scores: Tensor) -> Tensor:
        """Mask the experts outside each token's best groups.

        DeepSeek rates a group by its two best experts; Megatron's rule agrees only at some sizes.
        """
        if not self.config.moe_router_group_topk:
            return scores
        grouped = scores.detach().unflatten(1, (self.config.moe_router_num_groups, -1))
        ratings = grouped.topk(2, dim=2).values.sum(dim=2)
        best = ratings.topk(self.config.moe_router_group_topk, dim=1).indices
        barred = torch.ones_like(ratings, dtype=torch.bool).scatter(1, best, False)
        return grouped.masked_fill(barred[..., None], -torch.inf).flatten(1)

    def _auxiliary_loss(self, logits: Tensor, routing: Routing) -> Tensor | None:
        """Return these tokens' share of the step's z-loss and load-balancing loss.

        Megatron's own are taken per microbatch, and so change with packing.
        """
        config, totals = self.config, routing.totals
        per_token = []
        assert totals is not None
        if config.moe_z_loss_coeff:
            per_token.append(
                config.moe_z_loss_coeff * logits.float().logsumexp(dim=1).square() / totals.tokens
            )
        if (coefficients := self._balance_coefficients(routing, totals)) is not None:
            scores = _SCORES[self.score_function](logits.float())
            shares = scores / (scores.sum(dim=1, keepdim=True) + 1e-20)
            per_token.append(config.moe_aux_loss_coeff * (shares * coefficients).sum(dim=1))
        if not per_token:
            return None
        return torch.stack(per_token).sum(dim=0) @ routing.weights * routing.loss_scale

    def _balance_coefficients(self, routing: Routing, totals: Totals) -> Tensor | None:
        """Return the load-balancing loss's coefficient for a token's score of each expert.

        The Switch loss is experts * sum(load fraction * mean score), so it is linear in the scores.
        """
        if hasattr(self, "table"):
            return None  # no score can change a hash router's load
        experts, topk = self.config.num_moe_experts, self.config.moe_router_topk
        if routing.step_load is not None:
            step_load = routing.step_load[self.layer_number - 1]
            return (step_load * experts / (topk * totals.tokens**2)).float()
        if routing.sequences is None:
            return None
        routed = routing.weights.new_zeros(len(self.chosen), experts).scatter_(1, self.chosen, 1)
        load = routed.new_zeros(routing.sequence_count + 1, experts)
        load.index_add_(0, routing.sequences, routed * routing.weights[:, None])
        dist.all_reduce(load, group=self.tp_cp_group)
        lengths = (load.sum(dim=1, keepdim=True) / topk).clamp(min=1)
        return (load * experts / (topk * lengths.square() * totals.paths))[routing.sequences]
