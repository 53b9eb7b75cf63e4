"""Rules on PPO's settings, and on the keys that only PPO reads."""

from collections.abc import Iterator

from nemo_rl_moe.config.algorithms import CRITIC
from nemo_rl_moe.config.functions import LOSS_KEY
from nemo_rl_moe.errors import Finding
from nemo_rl_moe.spec.resolved import ResolvedConfig

KL_IN_REWARD = "loss_fn.use_kl_in_reward"
_WARM_UP = "ppo.policy_training_start_step"


def steps(resolved: ResolvedConfig) -> Iterator[Finding]:
    config = resolved.algorithm
    if not config.max_num_epochs:
        yield resolved.at("ppo.max_num_epochs", "must be at least 1, or -1 for no limit.")
    if config.passes > 1 and resolved.get("loss_fn.force_on_policy_ratio"):
        yield resolved.at(
            "loss_fn.force_on_policy_ratio",
            f"needs one optimizer step a rollout, and ppo.ppo_epochs = {config.passes}. "
            "Set that to 1, or this to false.",
        )
    if config.max_rounds and config.sequences_per_row == 1:
        yield resolved.at(
            "ppo.use_dynamic_sampling",
            "would drop every prompt, as a single reward cannot vary. Set it to false, or raise "
            "ppo.num_generations_per_prompt.",
        )
    if config.idle_steps and CRITIC not in resolved.roles:
        yield resolved.at(_WARM_UP, "would train nothing, as raw_reward has no critic. Use 0.")
    elif config.idle_steps >= config.max_num_steps:
        yield resolved.at(
            _WARM_UP,
            f"leaves the policy none of ppo.max_num_steps = {config.max_num_steps}, so only the "
            "critic trains.",
            "warning",
        )


def critic_batches(resolved: ResolvedConfig) -> Iterator[Finding]:
    rollout, critic = resolved.rollout_size, resolved.roles.get(CRITIC)
    if critic and rollout % critic.batch_size and critic.batch_size != resolved.batch_size:
        yield critic.at(
            "policy.train_global_batch_size",
            f"does not divide a step's {rollout} sequences. Use {rollout}, or a divisor of it.",
        )


def kl_in_reward(resolved: ResolvedConfig) -> Iterator[Finding]:
    """Only GAE gives each token a reward, from which the KL can be subtracted."""
    if not resolved.get(KL_IN_REWARD):
        return
    if CRITIC not in resolved.roles:
        message = "is built only for PPO with GAE. Set it to false, to have the KL in the loss."
        yield resolved.at(KL_IN_REWARD, message, "unsupported")
    elif resolved.get(LOSS_KEY):
        yield resolved.at(KL_IN_REWARD, f"conflicts with {LOSS_KEY}, which has the KL term.")
