"""PPO: a critic's values give each sampled token its own advantage."""

import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from nemo_rl_moe.algorithms.advantages import with_loss_only_where
from nemo_rl_moe.algorithms.gae import explained_variance, gae, raw_reward
from nemo_rl_moe.algorithms.loss import Readout, head_values, unfiltered_logprobs
from nemo_rl_moe.algorithms.losses.policy_gradient import kl_terms
from nemo_rl_moe.algorithms.losses.value import OLD_VALUES, RETURNS
from nemo_rl_moe.algorithms.rewards import Floats, scored_mean, shaped
from nemo_rl_moe.cluster.workers import WorkerGroup
from nemo_rl_moe.config.algorithms import CRITIC
from nemo_rl_moe.trainer.algorithms.on_policy import OnPolicy, Sampled, TrainBatch, advantage_range
from nemo_rl_moe.trainer.logprob_errors import mismatched
from nemo_rl_moe.trainer.loop import AlgorithmSetup, StepBatch
from nemo_rl_moe.trainer.policy import Policy, TrainResult
from nemo_rl_moe.trainer.scoring import score
from nemo_rl_moe.types import Episode, Metrics, Rollout, TrainGroup, sampling_of


class PPO(OnPolicy):
    """Estimates a rollout's advantages once, and then trains the critic and the policy on it."""

    def __init__(self, setup: AlgorithmSetup) -> None:
        super().__init__(setup)
        self.settings = setup.run.resolved.settings
        self.cfg = self.settings["ppo"]
        self.critic: Policy | None = None
        if workers := setup.roles.get(CRITIC):
            self.critic = Policy(workers, setup.progress.step, setup.policy.keep_gradients)
        self.critic_groups: list[TrainGroup] = []  # of the rollout that was prepared last

    def prepare(self, rollout: Rollout) -> TrainBatch:
        started, longest = time.perf_counter(), self.run.spec.longest_episode
        rewards = np.array([shaped(group, self.cfg, longest) for group in rollout.groups])
        groups, metrics = self._with_loss(rollout)
        metrics["shaped_reward"] = scored_mean(rewards)
        lengths = [episode.num_loss_tokens for episode in _episodes(groups)]
        if self.critic:
            penalties = self._kl_penalties(groups, lengths, metrics)
            by_token = list(map(_token_rewards, rewards.ravel(), penalties))
            values = self._read(self.critic.workers, groups, head_values)
            advantages, returns = gae(by_token, values, self.cfg["adv_estimator"])
            self.critic_groups = _for_the_critic(groups, returns, values)
            metrics |= _critic_metrics(np.concatenate(returns), np.concatenate(values))
        else:
            advantages = raw_reward(rewards.ravel(), lengths, self.cfg["adv_estimator"])
        columns = map(_as_column, _episodes(groups), advantages)
        groups = [replace(g, advantages=[next(columns) for _ in g.episodes]) for g in groups]
        seconds = {"advantage_calculation": time.perf_counter() - started}
        return TrainBatch(groups, metrics | advantage_range(groups), seconds)

    def train(self, batch: StepBatch[Sampled]) -> TrainResult:
        """Train the critic and then the policy. Neither reads the other's new weights."""
        if not self.critic:
            return super().train(batch)
        of_the_critic = self.critic.train(self.critic_groups)
        return super().train(batch).after(of_the_critic, CRITIC)

    def _with_loss(self, rollout: Rollout) -> tuple[list[TrainGroup], Metrics]:
        """Take the loss from the episodes that will not train, so that no statistic counts them."""
        threshold = self.cfg["seq_logprob_error_threshold"]
        left_out, metrics = mismatched(self.policy.workers, rollout.groups, threshold)
        groups = []
        for group, is_left_out in zip(rollout.groups, left_out, strict=True):
            if self.run.algorithm.drops_truncated:
                is_left_out |= [episode.truncated for episode in group.episodes]
            episodes = with_loss_only_where(group.is_scored & ~is_left_out, group)
            groups.append(TrainGroup(group.prompt.tokens, episodes, [1.0] * len(episodes)))
        return groups, metrics

    def _kl_penalties(
        self, groups: list[TrainGroup], lengths: list[int], metrics: Metrics
    ) -> list[Floats]:
        """Each token's penalty under `use_kl_in_reward`. It adds the mean KL to `metrics`."""
        cfg, workers = self.settings["loss_fn"], self.policy.workers
        if not (cfg["use_kl_in_reward"] and workers.spec.needs_reference):
            return [np.zeros(length) for length in lengths]
        own = self._read(workers, groups, unfiltered_logprobs, replay=workers.spec.replays_routes)
        first = self._read(workers, groups, unfiltered_logprobs, of_reference=True)
        logp, reference = (torch.from_numpy(np.concatenate(each)) for each in (own, first))
        kl = kl_terms(logp, reference, logp, cfg)[1].numpy()
        metrics["kl"] = float(kl.sum() / max(len(kl), 1))
        return np.split(cfg["reference_policy_kl_penalty"] * kl, np.cumsum(lengths)[:-1])

    def _read(
        self, workers: WorkerGroup, groups: list[TrainGroup], readout: Readout, **how: bool
    ) -> list[Floats]:
        """Return each episode's `readout` at its tokens with loss."""
        sampling = sampling_of(self.settings["policy"]["generation"])
        columns = (each for own in score(workers, groups, readout, sampling, **how) for each in own)
        return [next(columns)[episode.loss_mask].astype(float) for episode in _episodes(groups)]


ALGORITHM = PPO


def _episodes(groups: Sequence[TrainGroup]) -> list[Episode]:
    return [episode for group in groups for episode in group.episodes]


def _token_rewards(reward: float, penalties: Floats) -> Floats:
    """An episode's reward falls on its last sampled token."""
    rewards = -penalties
    rewards[-1:] += reward
    return rewards


def _as_column(episode: Episode, at_loss_tokens: Floats) -> NDArray[np.float32]:
    column = np.zeros(len(episode.tokens), np.float32)
    column[episode.loss_mask] = at_loss_tokens
    return column


def _for_the_critic(
    groups: Sequence[TrainGroup], returns: Sequence[Floats], values: Sequence[Floats]
) -> list[TrainGroup]:
    """The groups with the columns of the critic's loss, and without the policy's routes."""
    episodes = (
        replace(e, routes=None, columns={RETURNS: _as_column(e, r), OLD_VALUES: _as_column(e, v)})
        for e, r, v in zip(_episodes(groups), returns, values, strict=True)
    )
    return [replace(group, episodes=[next(episodes) for _ in group.episodes]) for group in groups]


def _critic_metrics(returns: Floats, values: Floats) -> Metrics:
    if not returns.size:
        return {}
    return {
        f"{CRITIC}/returns_mean": float(returns.mean()),
        f"{CRITIC}/values_mean": float(values.mean()),
        f"{CRITIC}/explained_var": explained_variance(returns, values),
    }
