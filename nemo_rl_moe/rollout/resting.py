"""Rest the prompts that the policy always or never solves, since they give no gradient."""

from collections.abc import Mapping
from dataclasses import replace

from nemo_rl_moe.algorithms.rewards import vary
from nemo_rl_moe.config.schema.data import RestConfig
from nemo_rl_moe.data.prompts import PromptStream
from nemo_rl_moe.types import Group, Rollout


class Resting:
    """The rows that sit out, as the steps that were handed to the training loop have decided.

    A rollout that is sampled ahead has no say until its step comes. So what a step draws does not
    depend on timing, and a checkpoint has all that is needed to resume exactly.
    """

    def __init__(self, cfg: RestConfig, prompts: PromptStream) -> None:
        self.epochs, self.solved_at, self.prompts = cfg["epochs"], cfg["solved_at"], prompts
        # As `DataPosition.resting`. It is replaced and never changed, as positions share it.
        self.rows: Mapping[str, int] = prompts.position.resting if self.epochs else {}

    def after(self, rollout: Rollout) -> Rollout:
        """Rest the rollout's prompts that deserve it, and record who rests in its position."""
        if self.epochs:
            rows = {row: last for row, last in self.rows.items() if last >= rollout.position.epoch}
            for group in filter(self._deserves_rest, rollout.generated):
                rows[self.prompts.row_key(group.prompt.index)] = group.prompt.epoch + self.epochs
            self.rows = rows
        return replace(rollout, position=replace(rollout.position, resting=self.rows))

    def _deserves_rest(self, group: Group) -> bool:
        rewards = group.rewards[group.is_scored]
        if len(rewards) < 2:
            return False
        if self.solved_at is None:
            return not vary(rewards)
        return len(set(rewards >= self.solved_at)) == 1
