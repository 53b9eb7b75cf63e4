"""When vLLM drafts tokens with the model's own multi-token-prediction (MTP) layer."""

from typing import Any

from nemo_rl_moe.config.inactive import VLLM_CFG, VLLM_KWARGS
from nemo_rl_moe.spec.resolved import ResolvedConfig

NAME = "speculative_config"
LENGTH = "num_speculative_tokens"


def asks_for_mtp(name: str, value: Any) -> bool:
    """Whether an entry of `vllm_kwargs` asks for that, and keeps the policy's distribution."""
    if name != NAME or not isinstance(value, dict) or value.get("model"):
        return False
    is_exact = value.get("rejection_sample_method") != "synthetic"
    return is_exact and str(value.get("method")).endswith("mtp")


def states_a_length(value: Any) -> bool:
    """Whether a `speculative_config` says how many tokens to draft, which vLLM needs to start."""
    return type(value.get(LENGTH)) is int and value[LENGTH] >= 1


def why_no_drafter(resolved: ResolvedConfig) -> str | None:
    """Why vLLM cannot draft with the MTP layer in this run, as a clause."""
    if resolved.source is None:
        return "the model's shape is unknown"
    if why := resolved.why_no_mtp:
        return why
    assert resolved.model.mtp is not None
    if resolved.model.mtp.count > 1:
        return "a drafter of several layers gets no weight updates"
    if resolved.get(f"{VLLM_CFG}.precision") == "fp8":
        return "the drafter of an FP8 engine gets no weight updates"
    if resolved.get(f"{VLLM_CFG}.pipeline_parallel_size") > 1:
        return "in vLLM's pipeline the drafter has an embedding of its own, which gets no updates"
    if resolved.get("policy.router_replay.enabled") and resolved.fields.num_moe_experts:
        return "router replay is not built for drafted tokens"
    if resolved.get("cluster.device") == "cpu" and resolved.get("policy.generation.top_k"):
        return "on a CPU, vLLM's top-k fails in a step that has no drafted token"
    return None


def speculative_config(resolved: ResolvedConfig) -> dict[str, Any] | None:
    """The recipe's `speculative_config`, if vLLM gets it."""
    stated = (resolved.get(VLLM_KWARGS) or {}).get(NAME)
    if not (stated and asks_for_mtp(NAME, stated)) or why_no_drafter(resolved):
        return None
    return {name: value for name, value in stated.items() if value is not None}
