"""Find out which kind of environment a source has, by loading it in a process of its own."""

import functools

from nemo_rl_moe.config.datasets import Source
from nemo_rl_moe.config.interactions import Interaction, interaction_of
from nemo_rl_moe.config.loading import LoadedRecipe
from nemo_rl_moe.config.rewards import rewards_of
from nemo_rl_moe.errors import RecipeError
from nemo_rl_moe.usercode.environments import EnvironmentInterface, inspect_environment
from nemo_rl_moe.usercode.process import START_SECONDS, load_in_a_process
from nemo_rl_moe.usercode.protocol import Interface, LoadFailure, Setup


def probe(
    recipe: LoadedRecipe, interaction: Interaction, seconds: float = START_SECONDS
) -> EnvironmentInterface | LoadFailure | None:
    """The interface of an interaction's environment, or None if it has no environment."""
    known = vars(recipe).setdefault("probed_environments", {})  # so that a run loads each once
    if interaction.environment and interaction not in known:
        inspection = functools.partial(inspect_environment, interaction.environment_kwargs)
        found = load_in_a_process(
            Setup(interaction.environment.code(), inspection=inspection), seconds
        )
        known[interaction] = found.inspected if isinstance(found, Interface) else found
    return known.get(interaction)


def environment_of(source: Source) -> EnvironmentInterface | None:
    """The interface of a source's environment. Raises RecipeError if the source cannot use it."""
    interaction = interaction_of(source)
    if not (interaction and (named := interaction.environment)):
        return None
    found, algorithm = probe(source.recipe, interaction), source.recipe.algorithm
    assert found is not None
    if isinstance(found, LoadFailure):
        fault = f"cannot be used: {found.reason}"
    elif not (found.has_a_reward or rewards_of(source)):
        fault = f"has no get_reward(). Add one, or name a reward in {source.path}.env_name"
    elif twice := [tool.attribute for tool in interaction.tools if tool.attribute in found.tools]:
        fault = f"has a method {twice[0]}, and {source.key('tools')} has one too. Rename one"
    elif found.tools and algorithm.max_turns == 1:
        fault = f"has tools, which need a {algorithm.key('max_rollout_turns')} of 2 or more"
    else:
        return found
    message = f"The environment {named.function} {fault}."
    raise RecipeError([source.recipe.finding("error", named.key, message)])
