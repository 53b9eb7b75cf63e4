"""Specs of the feed-forward blocks (a dense MLP or an MoE). Each spec lists its weights."""

from collections.abc import Iterator
from dataclasses import dataclass

from nemo_rl_moe.models.weights import Linear, Replicated, Weight

GATE_UP = ("gate_proj", "up_proj")  # which Megatron stacks into one linear layer
# Granite 4's names, where one module holds the gate's rows and then the up projection's.
_FUSED_GATE_UP, _FUSED_DOWN = ("input_linear", "input_linear"), "output_linear"
ROUTER_BIAS = "mlp.gate.e_score_correction_bias"
EXPERT_TABLE = "mlp.gate.tid2eid"  # a hash router's, and the only tensor of integers
BUFFERS = ROUTER_BIAS, EXPERT_TABLE  # they are never rounded to the dtype of training
SQRT_SOFTPLUS = "sqrtsoftplus"  # DeepSeek-V4's `moe_router_score_function`


@dataclass(frozen=True)
class DenseMLP:
    width: int
    gated: bool = True  # SwiGLU if true, else a squared ReLU
    bias: bool = False
    fused_inputs: bool = False  # the files store the gate and up projections as one tensor

    def weights(self, hidden: int) -> Iterator[Weight]:
        return _projections("mlp", "mlp", hidden, self)


@dataclass(frozen=True)
class MixtureOfExperts:
    experts: int
    expert_width: int
    shared_width: int = 0  # of all shared experts together
    router_bias: bool = False  # a bias that only affects expert selection, and has no gradient
    gated: bool = True
    bias: bool = False  # on the router's logits, and on the routed experts' projections
    shared_gate: bool = False  # a sigmoid of the token scales the shared experts' output
    latent_width: int = 0  # if set, routed experts work on a projection of this width
    fused_shared_inputs: bool = False  # as `DenseMLP.fused_inputs`, for the shared experts
    table: tuple[int, int] | None = None  # a hash router's experts: [vocabulary, top-k]

    def weights(self, hidden: int) -> Iterator[Weight]:
        yield Replicated("mlp.router.weight", "mlp.gate.weight", (self.experts, hidden), "router")
        if self.bias:
            yield Replicated("mlp.router.bias", "mlp.gate.bias", (self.experts,), "router")
        if self.table:
            yield Replicated("mlp.router.table", EXPERT_TABLE, self.table, "buffer")
        elif self.router_bias:
            yield Replicated("mlp.router.expert_bias", ROUTER_BIAS, (self.experts,), "buffer")
        inner = self.latent_width or hidden
        if self.latent_width:
            yield Linear("mlp.fc1_latent_proj", (("mlp.fc1_latent_proj", inner),), hidden, None)
        expert = DenseMLP(self.expert_width, self.gated, self.bias)
        yield from _projections("mlp.experts", "mlp.experts.{expert}", inner, expert, self.experts)
        if self.latent_width:
            yield Linear("mlp.fc2_latent_proj", (("mlp.fc2_latent_proj", hidden),), inner, None)
        if self.shared_width:
            shared = DenseMLP(self.shared_width, self.gated, fused_inputs=self.fused_shared_inputs)
            yield from _projections("mlp.shared_experts", "mlp.shared_experts", hidden, shared)
        if self.shared_gate:
            yield Replicated(
                "mlp.shared_experts.gate_weight", "mlp.shared_expert_gate.weight", (1, hidden)
            )


FeedForward = DenseMLP | MixtureOfExperts


def _projections(
    name: str, hf_name: str, hidden: int, mlp: DenseMLP, experts: int = 0
) -> Iterator[Linear]:
    inputs, output = (_FUSED_GATE_UP, _FUSED_DOWN) if mlp.fused_inputs else (GATE_UP, "down_proj")
    up = tuple((f"{hf_name}.{part}", mlp.width) for part in inputs[0 if mlp.gated else 1 :])
    down = ((f"{hf_name}.{output}", hidden),)
    yield Linear(f"{name}.linear_fc1", up, hidden, "out", mlp.bias, experts=experts)
    yield Linear(f"{name}.linear_fc2", down, mlp.width, "in", mlp.bias, experts=experts)
