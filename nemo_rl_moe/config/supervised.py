"""A supervised run is counted, validated and saved as an RL run with one episode a prompt."""

from typing import cast

from nemo_rl_moe.config.schema.run import Recipe

_SAME_IN_BOTH = (
    "max_num_steps",
    "max_num_epochs",
    "seed",
    "val_period",
    "val_at_start",
    "val_at_end",
)
_BATCH = 32  # where policy.train_global_batch_size is null


def with_sft_in_place_of_grpo(settings: Recipe) -> Recipe:
    sft = settings["sft"]
    validated = sft["val_batches"] * sft["val_global_batch_size"]
    grpo = {
        **settings["grpo"],
        **{name: value for name, value in sft.items() if name in _SAME_IN_BOTH},
        "num_prompts_per_step": settings["policy"]["train_global_batch_size"] or _BATCH,
        "num_generations_per_prompt": 1,
        "max_val_samples": validated if validated > 0 else None,
    }
    loss_fn = {**settings["loss_fn"], "reference_policy_kl_penalty": 0.0}
    return cast(Recipe, {**settings, "grpo": grpo, "loss_fn": loss_fn})
