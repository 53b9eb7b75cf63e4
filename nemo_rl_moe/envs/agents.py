"""The processes of a source's agent."""

import logging
import os
import sys
import threading
from collections.abc import Mapping
from dataclasses import replace

from nemo_rl_moe.config.interactions import Interaction
from nemo_rl_moe.config.loading import LoadedRecipe
from nemo_rl_moe.errors import RecipeError
from nemo_rl_moe.usercode.agents import CANNOT_SHARE, in_a_shared_process, in_its_own_process
from nemo_rl_moe.usercode.overlapping import OverlappingPool
from nemo_rl_moe.usercode.pool import Limits
from nemo_rl_moe.usercode.process import UserProcess
from nemo_rl_moe.usercode.protocol import INTERRUPTED, LoadFailure, Outcome, Setup
from nemo_rl_moe.usercode.roles import require_agent

logger = logging.getLogger(__name__)

_ISOLATED_CONCURRENCY = 128


class AgentPools:
    """A few processes that an agent's episodes share, and one each for those that cannot."""

    def __init__(
        self, recipe: LoadedRecipe, source: Interaction, environment: Mapping[str, str]
    ) -> None:
        """Start the shared processes. Raises RecipeError if the agent cannot be loaded."""
        assert source.agent is not None
        self.title, self.max_concurrency = (
            f"The agent {source.agent.function}",
            source.max_concurrency,
        )
        self.setup = Setup(
            source.agent.code(), source.timeout, inspection=require_agent, environment=environment
        )
        first = UserProcess(replace(self.setup, adapter=in_a_shared_process))
        if isinstance(loaded := first.await_start(), LoadFailure):
            first.end()
            message = f"{self.title} could not be started: {loaded.reason}"
            raise RecipeError([recipe.finding("error", source.agent.key, message)])
        processes = min(source.workers, os.cpu_count() or 1)
        limits = Limits(processes, self.max_concurrency or sys.maxsize, reruns=False)
        self.shared = OverlappingPool(self.title, first, limits)
        self.can_share = True
        self.lock = threading.Lock()
        self._isolated: OverlappingPool | None = None

    def isolated(self) -> OverlappingPool:
        """The pool that gives each episode a process. It starts when it is first needed."""
        with self.lock:
            if self._isolated is None:
                setup = replace(self.setup, adapter=in_its_own_process)
                first = self.shared.spawner.submit(UserProcess, setup).result()
                self.shared.require_start(first)
                limits = Limits(1, self.max_concurrency or _ISOLATED_CONCURRENCY)
                self._isolated = OverlappingPool(self.title, first, limits)
            return self._isolated

    def must_run_alone(self, outcome: Outcome) -> bool:
        """Whether an episode's outcome in a shared process may be the result of sharing it."""
        if self.can_share and outcome.summary.startswith(CANNOT_SHARE):
            self.can_share = False
            logger.info(
                f"{self.title} gets a process for each episode, which is slower: {outcome.summary}."
            )
        return not self.can_share or outcome == INTERRUPTED

    def close(self) -> None:
        if self._isolated:
            self._isolated.close()
        self.shared.close()
