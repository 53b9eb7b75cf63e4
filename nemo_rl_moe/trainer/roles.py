"""Prepare the models beside the policy, and start their workers."""

import itertools
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from nemo_rl_moe.chat.tokenizer import load_tokenizer, tokenizer_in
from nemo_rl_moe.checkpoint.warm_start import WarmStart, has_vocabulary, tokenizer_folder
from nemo_rl_moe.checks.check import require_runnable
from nemo_rl_moe.cluster.role_ranks import on_own_ranks, on_shared_ranks
from nemo_rl_moe.cluster.workers import Launcher, WorkerGroup
from nemo_rl_moe.data.inputs import Inputs
from nemo_rl_moe.errors import RecipeError
from nemo_rl_moe.models.stored import fingerprint
from nemo_rl_moe.spec.policy_spec import PolicySpec, Schedule
from nemo_rl_moe.spec.resolved import MODEL_KEY, ResolvedConfig
from nemo_rl_moe.trainer.model_files import ModelFiles

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PreparedRole:
    """A role that is checked and ready to start. The `policy` of its config is its own section."""

    resolved: ResolvedConfig
    spec: PolicySpec
    files: ModelFiles

    @property
    def warm_start(self) -> WarmStart | None:
        return self.files.warm_start

    @cached_property
    def base(self) -> str:
        """A cheap fingerprint of the base weights, from a sample of their values."""
        return fingerprint(self.spec.weights, self.spec.algorithm.seed)


def prepare_role(
    role: ResolvedConfig, policy: ResolvedConfig, tokenizer: Any, schedule: Schedule
) -> PreparedRole:
    """Fetch a role's model, and check it against the policy and the policy's `tokenizer`."""
    files = ModelFiles.without_weights(role, None)
    if files.folder:
        role = ResolvedConfig.of(role.recipe, str(files.folder))
        require_runnable(role)
    if role.as_role.role.reads_episodes and role.get(MODEL_KEY) != policy.get(MODEL_KEY):
        _require_same_vocabulary(role, _tokenizer_of(role, files), tokenizer)
    files.fetch_weights(role)
    return PreparedRole(role, PolicySpec.of(role, files.folder, schedule, frozenset()), files)


def _tokenizer_of(role: ResolvedConfig, files: ModelFiles) -> Any:
    """The tokenizer that the model was trained with. Only one that has none gets the recipe's."""
    if files.folder:
        with tokenizer_folder(files.source or files.folder) as folder:
            if has_vocabulary(folder):
                return tokenizer_in(role.recipe, str(folder), MODEL_KEY)
    return load_tokenizer(role.recipe, files.folder)


def _require_same_vocabulary(role: ResolvedConfig, tokenizer: Any, of_policy: Any) -> None:
    theirs, ours = tokenizer.get_vocab(), of_policy.get_vocab()
    if differing := theirs.items() ^ ours.items():
        token, _ = min(differing, key=lambda item: item[::-1])
        own, policys = (each.get(token, "absent") for each in (theirs, ours))
        message = (
            f"has another vocabulary: the token {token!r:.40} is {own} there, and {policys} in the "
            "policy's tokenizer.\n"
            "  It is given the policy's token ids. Name a model with the policy's vocabulary."
        )
        raise RecipeError([role.at(MODEL_KEY, message)])


def frozen_weights(roles: Mapping[str, PreparedRole]) -> Inputs:
    """Fingerprint each frozen role's weights, so that a resume can tell if they have changed."""
    return {
        name: {
            "name": f"the {name}",
            "sha256": fingerprint(role.spec.weights, role.spec.algorithm.seed),
        }
        for name, role in roles.items()
        if not role.spec.algorithm.trains
    }


def start_roles(
    roles: Mapping[str, PreparedRole], cluster: Launcher, policy: WorkerGroup
) -> dict[str, WorkerGroup]:
    """Build each role's model, on ranks of its own or on those of the `policy`."""
    started, pools = {}, itertools.count()
    for name, role in roles.items():
        recipe = role.resolved.as_role
        logger.info(f"Starting the {name}, {role.resolved.placement_clause}.")
        if recipe.role.resources:
            started[name] = on_own_ranks(cluster.for_role(next(pools)), recipe, role.spec)
        else:
            started[name] = on_shared_ranks(policy.ranks, recipe, role.spec)
    return started
