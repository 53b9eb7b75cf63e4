"""The arithmetic of a step's batches, which the runtime and the planner share."""

from nemo_rl_moe.config.backend import BackendFields
from nemo_rl_moe.config.schema.run import Recipe

# Attention gathers a shared prefix's keys once for each branch. So that this memory is bounded,
# branches may gather this many keys for each token that a microbatch may hold.
KEYS_PER_TOKEN = 8


def parts_per_group(prompts: int, samples: int, replicas: int) -> int:
    """The replicas that share one prompt's samples: one, unless others would stand idle."""
    return min(max(replicas // prompts, 1), samples)


def completion_room(settings: Recipe, prompt_tokens: int, longest: int) -> int:
    """The most tokens that may follow such a prompt, within a limit of `longest`."""
    return min(longest, settings["policy"]["max_total_sequence_length"] - prompt_tokens)


def microbatch_tokens(settings: Recipe) -> int:
    """The most tokens in a packed microbatch."""
    policy = settings["policy"]
    unpacked = policy["train_micro_batch_size"] * policy["max_total_sequence_length"]
    return policy["sequence_packing"]["train_mb_tokens"] or unpacked


def mtp_chunk_size(settings: Recipe) -> int:
    """The rows of logits that multi-token prediction forms at once. It saves none of them."""
    return settings["policy"]["logprob_chunk_size"] or 1024


def balancing(fields: BackendFields) -> str | None:
    """What the auxiliary loss is taken over, `sequence` or `step`, where there is one."""
    kind = fields.moe_router_load_balancing_type
    if not fields.num_moe_experts or kind == "none" or not fields.moe_aux_loss_coeff:
        return None
    return "sequence" if kind == "seq_aux_loss" else "step"


def shares_prompts(settings: Recipe, fields: BackendFields) -> bool:
    """Whether training computes shared prefixes once. A per-sequence balancing loss cannot."""
    return settings["policy"]["share_prompts"] and balancing(fields) != "sequence"
