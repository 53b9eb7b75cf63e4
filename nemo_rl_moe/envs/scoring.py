"""Give each completion the reward that its prompt's source names."""

import math
import os
from collections import Counter
from collections.abc import Collection, Sequence

from nemo_rl_moe.batch import Prompt
from nemo_rl_moe.config.schema.data import EnvConfig
from nemo_rl_moe.envs import rewards
from nemo_rl_moe.envs.pool import ScoringPool, Verdict
from nemo_rl_moe.errors import RunError

# A verifier that fails this often in a row is broken, and training on its zeros would only do harm.
_MOST_FAILURES_IN_A_ROW = 64


class Scorer:
    def __init__(self, cfg: EnvConfig, names: Collection[str]) -> None:
        verifier = cfg["math"]
        self.pools: dict[str, ScoringPool] = {}
        if "math" in names:
            target, size = (
                f"nemo_rl_moe.envs.verifiers:{verifier['math_verify_impl']}",
                min(verifier["num_workers"], os.cpu_count() or 1),
            )
            self.pools["math"] = ScoringPool(target, size, verifier["timeout_seconds"])
        self.failures: Counter[str] = Counter()  # by kind, until the loop takes them
        self.in_a_row = 0

    def score(self, samples: Sequence[tuple[Prompt, str]]) -> list[float]:
        verdicts: dict[int, Verdict] = {}
        for name in {prompt.reward for prompt, _ in samples}:
            tasks = {i: (text, prompt.answer) for i, (prompt, text) in enumerate(samples) if prompt.reward == name}
            if name in self.pools:
                verdicts |= zip(tasks, self.pools[name].map(list(tasks.values())), strict=True)
            else:
                verdicts |= {i: Verdict(getattr(rewards, name)(*task)) for i, task in tasks.items()}
        return [self._accept(verdicts[index], *sample) for index, sample in enumerate(samples)]

    def _accept(self, verdict: Verdict, prompt: Prompt, text: str) -> float:
        if not math.isfinite(verdict.reward):
            raise RunError(f"The reward {prompt.reward} is {verdict.reward} for {prompt.place}, on {text[:200]!r}.")
        self.in_a_row = self.in_a_row + 1 if verdict.failure else 0
        if verdict.failure:
            self.failures[verdict.failure] += 1
        if self.in_a_row >= _MOST_FAILURES_IN_A_ROW:
            raise RunError(
                f"The reward {prompt.reward} failed {self.in_a_row} times in a row, "
                f"last for {prompt.place}: {verdict.detail}"
            )
        return verdict.reward

    def close(self) -> None:
        for pool in self.pools.values():
            pool.close()
