"""Start a role's workers, on ranks of their own or in the policy's processes."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from nemo_rl_moe.cluster.workers import Launcher, Poll, Ranks, WorkerGroup
from nemo_rl_moe.config.roles import RoleRecipe
from nemo_rl_moe.errors import WorkerError
from nemo_rl_moe.policy.guest import OnGuest, add_guest
from nemo_rl_moe.spec.policy_spec import PolicySpec
from nemo_rl_moe.types import Rendezvous


def on_own_ranks(launcher: Launcher, recipe: RoleRecipe, spec: PolicySpec) -> WorkerGroup:
    with _naming_the_role(recipe):
        return WorkerGroup(_RoleRanks(launcher.start(spec), recipe), spec)


def on_shared_ranks(policy: Ranks, recipe: RoleRecipe, spec: PolicySpec) -> WorkerGroup:
    """Like the policy's own workers, these may only be called from the loop's thread."""
    with _naming_the_role(recipe):
        policy.call(add_guest, [(recipe.role.name, spec)] * spec.layout.ranks)
    return WorkerGroup(_RoleRanks(policy, recipe), spec)


@contextlib.contextmanager
def _naming_the_role(recipe: RoleRecipe) -> Iterator[None]:
    """Make a rank's failure name the role, and make its advice name the role's keys."""
    try:
        yield
    except WorkerError as error:
        message = f"In the {recipe.role.name}: {recipe.reworded(str(error))}"
        raise WorkerError(message, error.details) from error.__cause__


@dataclass(frozen=True)
class _RoleRanks:
    """The `Ranks` of a role. If they are the policy's, each call goes on to their guest."""

    ranks: Ranks
    recipe: RoleRecipe

    def call(
        self,
        function: Callable[..., Any],
        arguments: Sequence[tuple[Any, ...]],
        poll: Poll | None = None,
    ) -> list[Any]:
        with _naming_the_role(self.recipe):
            return self.ranks.call(self._routed(function, takes_a_turn=True), arguments, poll)

    def peek(self, function: Callable[..., Any], arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        return self.ranks.peek(self._routed(function, takes_a_turn=False), arguments)

    def rendezvous(self, firsts: Sequence[int]) -> list[Rendezvous]:
        return self.ranks.rendezvous(firsts)

    def vacate(self) -> None:
        self.ranks.vacate()

    def _routed(self, function: Callable[..., Any], takes_a_turn: bool) -> Callable[..., Any]:
        role = self.recipe.role
        return function if role.resources else OnGuest(role.name, function, takes_a_turn)
