"""Megatron's router, with replay, load counts, and auxiliary losses that no layout changes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.transformer.moe.moe_utils import (
    MoEAuxLossAutoScaler,
    topk_routing_with_score_function,
)
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor

from nemo_rl_moe.types import Totals


@dataclass
class Tally:
    """What this rank's routers saw in one optimizer step."""

    load: Tensor  # [layer, expert]
    sums: Tensor  # tokens compared with the rollout, tokens that differ, the auxiliary losses

    @classmethod
    def empty(cls, config: Any, device: torch.device) -> "Tally":
        load = torch.zeros(
            config.num_layers, config.num_moe_experts or 0, dtype=torch.float64, device=device
        )
        return cls(load, load.new_zeros(3))


@dataclass
class Routing:
    """What the routers need to know about the tokens of one forward pass on this rank."""

    chosen: dict[int, Tensor] | None = None  # filled by layer, where it is given: [token, top-k]
    rollout: Tensor | None = None  # [token, layer, top-k]
    replay: bool = False
    # [token]: how many sequences it belongs to; 0 for padding.
    weights: Tensor = field(default_factory=Tensor)
    # [token]: of those sequences, how many have their routes in `rollout`.
    recorded: Tensor = field(default_factory=Tensor)
    tally: Tally | None = None
    totals: Totals | None = None  # given in the pass that takes gradients
    # [layer, expert] of the whole step, for the auxiliary loss over it.
    step_load: Tensor | None = None
    # [token] and their count, for the auxiliary loss over each sequence.
    sequences: Tensor | None = None
    sequence_count: int = 0
    kept: dict[tuple[int, str], Any] | None = None  # for a recomputation of this pass, by layer


@dataclass
class RoutingSlot:
    """Megatron passes a router nothing but its logits, so the routers of a model share this."""

    current: Routing = field(default_factory=Routing)


def unchanged(scores: Tensor) -> Tensor:
    return scores


class Router(TopKRouter):
    slot: RoutingSlot
    # Gives the scores that decide which experts are chosen. `rehearse` substitutes its reference's.
    scores_for_choice: Callable[[Tensor], Tensor] = staticmethod(unchanged)
    chosen: Tensor  # [token, top-k], of the latest call
    # Set for a dispatcher that takes the weights and the experts as [token, top-k], where
    # Megatron's take a weight and a flag for every expert.
    is_compact = False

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
            for load in counts:  # of whole numbers, so the order does not matter
                load.scatter_add_(0, experts, weights.to(load.dtype).flatten())
        loss = None if routing.totals is None else self._auxiliary_loss(logits, routing)
        if loss is not None:
            probs = MoEAuxLossAutoScaler.apply(probs, loss)
            if routing.tally is not None:
                routing.tally.sums[2] += loss.detach()
        return probs, routed

    def top_k(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's weights and experts."""
        config = self.config
        is_scaled = config.moe_router_pre_softmax or config.moe_router_topk_scaling_factor
        if is_scaled or config.moe_router_score_function != "softmax":
            return self._by_expert(logits)[0].gather(1, self.chosen), self.chosen
        best, chosen = self.get_replay_topk(logits, config.moe_router_topk)
        return best.softmax(1), chosen

    def _by_expert(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        config = self.config
        return topk_routing_with_score_function(
            logits,
            config.moe_router_topk,
            use_pre_softmax=config.moe_router_pre_softmax,
            scaling_factor=config.moe_router_topk_scaling_factor,
            score_function=config.moe_router_score_function,
            expert_bias=self.expert_bias,
            router_replay=self,
        )

    def once(self, name: str, compute: Callable[[], Any]) -> Any:
        """Compute something for this pass, and hand it to its recomputation."""
        kept, key = self.slot.current.kept, (self.layer_number, name)
        if kept is None:
            return compute()
        if key not in kept:
            kept[key] = compute()
        return kept[key]

    def get_replay_topk(
        self, scores: Tensor, topk: int, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        """Choose the experts, when Megatron asks.

        Under replay the weights still come from `scores`, so the router trains.
        """
        deciding = self._within_best_groups(self.scores_for_choice(scores))
        best, chosen = deciding.topk(topk, dim=1)
        self.chosen = self.once("chosen", lambda: self._replayed(chosen))
        if self.chosen is not chosen or deciding is not scores:
            best = scores.gather(1, self.chosen)
        return best, self.chosen

    def _replayed(self, chosen: Tensor) -> Tensor:
        """Record the router's own choice, and give the one that counts."""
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
        """These tokens' part of the step's auxiliary losses.

        Megatron's own are taken per microbatch, and so change with packing.
        """
        config, totals = self.config, routing.totals
        per_token = []
        assert totals is not None
        if config.moe_z_loss_coeff:
            per_token.append(
                config.moe_z_loss_coeff * logits.float().logsumexp(dim=1).square() / totals.tokens
            )
        if (price := self._price_of_experts(routing, totals)) is not None:
            scores = (
                logits.float().sigmoid()
                if self.score_function == "sigmoid"
                else logits.float().softmax(dim=1)
            )
            shares = scores / (scores.sum(dim=1, keepdim=True) + 1e-20)
            per_token.append(config.moe_aux_loss_coeff * (shares * price).sum(dim=1))
        return torch.stack(per_token).sum(dim=0) @ routing.weights if per_token else None

    def _price_of_experts(self, routing: Routing, totals: Totals) -> Tensor | None:
        """What the load-balancing loss charges a token for its score of each expert.

        The Switch loss is experts x sum(share of the load x mean score), so it is linear in those.
        """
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
        return (load * experts / (topk * lengths.square() * totals.sequences))[routing.sequences]
