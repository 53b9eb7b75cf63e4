"""PPO: a critic's values give each sampled token its own advantage."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from nemo_rl_moe.algorithms.advantages import with_loss_only_where
from nemo_rl_moe.algorithms.gae import explained_variance, gae, raw_reward, trajectories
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
        by_episode = np.concatenate([shaped(group, self.cfg, longest) for group in rollout.groups])
        groups, metrics = self._with_loss(rollout)
        metrics["shaped_reward"] = scored_mean(by_episode)
        (rewards, lengths), cfg = (
            trajectories(_episodes(groups), by_episode),
            self.cfg["adv_estimator"],
        )
        if self.critic:
            values = self._read(self.critic.workers, groups, head_values)
            kl = self._kl_for_the_reward(groups)
            weight = self.settings["loss_fn"]["reference_policy_kl_penalty"]
            advantages, returns = gae(
                rewards, values, lengths, cfg, 0 if kl is None else weight * kl
            )
            self.critic_groups = _for_the_critic(groups, returns, values)
            metrics |= _estimate_metrics(returns, values, kl)
        else:
            advantages = raw_reward(rewards, lengths, cfg)
        columns = _as_columns(groups, advantages)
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

    def _kl_for_the_reward(self, groups: list[TrainGroup]) -> Floats | None:
        """Each token's KL to the reference, if `use_kl_in_reward` makes that a penalty."""
        cfg, workers = self.settings["loss_fn"], self.policy.workers
        if not (cfg["use_kl_in_reward"] and workers.spec.needs_reference):
            return None
        own = self._read(workers, groups, unfiltered_logprobs, replay=workers.spec.replays_routes)
        first = self._read(workers, groups, unfiltered_logprobs, of_reference=True)
        logp, reference = torch.from_numpy(own), torch.from_numpy(first)
        return kl_terms(logp, reference, logp, cfg)[1].numpy()

    def _read(
        self, workers: WorkerGroup, groups: list[TrainGroup], readout: Readout, **how: bool
    ) -> Floats:
        """Return `readout` at the tokens with loss, one episode after another."""
        sampling = sampling_of(self.settings["policy"]["generation"])
        found = score(workers, groups, readout, sampling, **how)
        values = np.concatenate([column for columns in found for column in columns], dtype=float)
        return values[np.concatenate([episode.loss_mask for episode in _episodes(groups)])]


ALGORITHM = PPO


def _episodes(groups: Sequence[TrainGroup]) -> list[Episode]:
    return [episode for group in groups for episode in group.episodes]


def _as_columns(groups: Sequence[TrainGroup], values: Floats) -> Iterator[NDArray[np.float32]]:
    """Spread the values of the tokens with loss over each episode's tokens."""
    for episode in _episodes(groups):
        column = np.zeros(len(episode.tokens), np.float32)
        column[episode.loss_mask], values = np.split(values, [episode.num_loss_tokens])
        yield column


def _for_the_critic(
    groups: Sequence[TrainGroup], returns: Floats, values: Floats
) -> list[TrainGroup]:
    """The groups with the columns of the critic's loss, and without the policy's routes."""
    columns = zip(_as_columns(groups, returns), _as_columns(groups, values), strict=True)
    episodes = (
        replace(episode, routes=None, columns={RETURNS: own_returns, OLD_VALUES: own_values})
        for episode, (own_returns, own_values) in zip(_episodes(groups), columns, strict=True)
    )
    return [replace(group, episodes=[next(episodes) for _ in group.episodes]) for group in groups]


def _estimate_metrics(returns: Floats, values: Floats, kl: Floats | None) -> Metrics:
    if not returns.size:
        return {}
    return {
        **({} if kl is None else {"kl": float(kl.mean())}),
        f"{CRITIC}/returns_mean": float(returns.mean()),
        f"{CRITIC}/values_mean": float(values.mean()),
        f"{CRITIC}/explained_var": explained_variance(returns, values),
    }
