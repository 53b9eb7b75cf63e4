"""The five forms of one MoE layer that `bench_moe_layer.py` times.

All have the same weights, router and tokens.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

from nemo_rl_moe.cpu import kernels
from nemo_rl_moe.mcore.model import PolicyModel
from nemo_rl_moe.spec.policy_spec import PolicySpec

_DENSE_SIDE = {"cpu": 2048, "cuda": 8192}


@dataclass
class Contender:
    forward: Callable[[Tensor], Tensor]  # [token, 1, dim], in and out
    parameters: list[Tensor]
    last_gradient: Callable[[], Tensor]  # of the experts' second projection, [expert, dim, hidden]

    def run(self, tokens: Tensor, gradient: Tensor, check: bool = False) -> list[Tensor]:
        """One pass. With `check`, returns the output, the tokens' gradient and a weight's."""
        tokens = tokens.detach().requires_grad_()
        output = self.forward(tokens)
        output.backward(gradient)
        results = (
            [x.detach().float().clone() for x in (output, tokens.grad, self.last_gradient())]
            if check
            else []
        )
        for parameter in self.parameters:
            parameter.grad = None
        return results


class Field:
    def __init__(self, spec: PolicySpec, device: torch.device, tokens: int, skew: float) -> None:
        self.spec, self.device = spec, device
        self.layer = self._layer(spec)
        self.first = self.layer.experts.linear_fc1.weight
        self.second = self.layer.experts.linear_fc2.weight
        torch.manual_seed(0)
        self.tokens, self.gradient = self.inputs(tokens, skew)

    def inputs(self, count: int, skew: float) -> tuple[Tensor, Tensor]:
        """Tokens, and a gradient for the output."""
        tokens, gradient = self.first.new_empty(2, count, 1, self.first.shape[2]).normal_()
        # Only expert 0 reads a token's first feature, which draws or repels it where there is skew.
        drawn = torch.rand(count) < skew
        tokens[:, 0, 0] = torch.where(drawn, 1.0, -1.0) if skew else 0.0
        return tokens, gradient

    def _layer(self, spec: PolicySpec) -> Any:
        (layer,) = PolicyModel(spec, self.device).moe_layers
        router = layer.router.weight.data
        router /= 2 * router.float().norm(dim=1, keepdim=True)
        router[:, 0], router[0, 0] = 0.0, 4.0
        return layer

    def routes(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's weights and experts, [token, top-k]."""
        logits = F.linear(tokens.flatten(0, 1).float(), self.layer.router.weight.float())
        raw = self.layer.config.moe_router_pre_softmax
        best, experts = (logits.softmax(dim=1) if raw else logits).topk(
            self.layer.config.moe_router_topk
        )
        return (best if raw else best.softmax(dim=1)).to(tokens.dtype), experts

    @property
    def counts(self) -> Tensor:
        return self.routes(self.tokens)[1].flatten().bincount(minlength=len(self.first))

    def ours(self) -> Contender:
        """Our layer, whose products add to the buffers that DDP would give the experts."""
        fields = self.spec.fields
        has_kernel = kernels.serves(self.first) or (self.first.is_cuda and fields.bf16)
        adds = has_kernel and not fields.moe_expert_precision
        for weight in (self.first, self.second) if adds else ():
            weight.main_grad, weight.grad_added_to_main_grad = torch.zeros_like(weight), False
        return Contender(
            lambda x: self.layer(x)[0],
            list(self.layer.parameters()),
            lambda: self.second.main_grad if adds else self.second.grad,
        )

    def megatron(self) -> Contender:
        sequential = {"moe_grouped_gemm": False, "moe_expert_precision": None}
        fields, written = self.spec.fields.changed(sequential), self.spec.written | set(sequential)
        layer = self._layer(replace(self.spec, fields=fields, written=written))
        seconds = [expert.linear_fc2.weight for expert in layer.experts.local_experts]
        return Contender(
            lambda x: layer(x)[0],
            list(layer.parameters()),
            lambda: torch.stack([w.grad for w in seconds]),
        )

    def transformers(self, implementation: str) -> Contender:
        count, dim, hidden = self.second.shape
        config = Qwen3MoeConfig(num_experts=count, hidden_size=dim, moe_intermediate_size=hidden)
        config._experts_implementation = implementation
        with torch.device("meta"):
            experts = Qwen3MoeExperts(config)
        experts.gate_up_proj, experts.down_proj = (
            torch.nn.Parameter(w.detach()) for w in (self.first, self.second)
        )

        def forward(tokens: Tensor) -> Tensor:
            weights, chosen = self.routes(tokens)
            return experts(tokens.flatten(0, 1), chosen, weights).view_as(tokens)

        return Contender(
            forward,
            [*experts.parameters(), self.layer.router.weight],
            lambda: experts.down_proj.grad,
        )

    def padded(self) -> Contender:
        first, second = (weight.detach().requires_grad_() for weight in (self.first, self.second))

        def forward(tokens: Tensor) -> Tensor:
            weights, chosen = self.routes(tokens)
            expert, order = chosen.flatten().sort(stable=True)
            counts, token = expert.bincount(minlength=len(first)), order // chosen.shape[1]
            most, flat = int(counts.max()), tokens.flatten(0, 1)
            place = (
                torch.arange(len(order), device=order.device)
                - (counts.cumsum(0) - counts)[expert]
                + expert * most
            )
            rows = flat.new_zeros(len(first) * most, flat.shape[1]).index_copy(
                0, place, flat.index_select(0, token)
            )
            gate, up = (rows.view(len(first), most, -1) @ first.mT).chunk(2, dim=2)
            results = ((F.silu(gate) * up) @ second.mT).flatten(0, 1).index_select(0, place)
            return (
                torch.zeros_like(flat)
                .index_add(0, token, results * weights.flatten()[order, None])
                .view_as(tokens)
            )

        return Contender(forward, [first, second, self.layer.router.weight], lambda: second.grad)

    def dense(self, side: int | None) -> tuple[Callable[[], object], float]:
        """A large square product, and how many times its FLOPs the layer's six products have.

        It is in float32 on a CPU where torch's bfloat16 is slower, and so would be no limit.
        """
        side = side or _DENSE_SIDE[self.device.type]
        dtype = torch.float32 if kernels.needs_widening(self.first) else None
        left, right, result = self.first.new_empty(3, side, side, dtype=dtype).normal_()
        per_expert = self.first[0].numel() + self.second[0].numel()
        weights = per_expert * self.layer.config.moe_router_topk
        return lambda: torch.mm(left, right, out=result), 3 * len(self.tokens) * weights / side**3
