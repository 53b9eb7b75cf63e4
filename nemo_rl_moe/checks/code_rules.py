"""Rules on the user's own code: agents, tools, environments, the loss and the estimator."""

from collections.abc import Callable, Iterator
from typing import Any

from nemo_rl_moe.config.datasets import Source, sources
from nemo_rl_moe.config.environments import environment_of, probe
from nemo_rl_moe.config.functions import ESTIMATOR_KEY, LOSS_KEY, CodeRef
from nemo_rl_moe.config.interactions import AGENT, OPENENV, interaction_of, interactions
from nemo_rl_moe.config.rewards import ENVIRONMENT, Convention, Reward, rewards_of
from nemo_rl_moe.errors import Finding, InputError, Level
from nemo_rl_moe.spec.resolved import ResolvedConfig
from nemo_rl_moe.usercode import roles
from nemo_rl_moe.usercode.loading import InvalidUserCode
from nemo_rl_moe.usercode.process import load_in_a_process
from nemo_rl_moe.usercode.protocol import Interface, LoadFailure, Setup

_LOADING_SECONDS = 30.0
Inspection = Callable[[Any], object] | None


def _every_source(resolved: ResolvedConfig) -> list[Source]:
    return sources(resolved.recipe, "train") + sources(resolved.recipe, "validation")


def _named(resolved: ResolvedConfig) -> dict[CodeRef, Inspection]:
    """The user code that the recipe names, but for rewards and environments, with its check."""
    found: dict[CodeRef, Inspection] = {}
    for each in interactions(resolved.recipe):
        found |= dict.fromkeys(each.tools, roles.tool_schema)
        if each.agent:
            found[each.agent] = roles.require_agent
    if resolved.get(LOSS_KEY):
        found[CodeRef.at(resolved.recipe, LOSS_KEY)] = roles.require_loss
    if ":" in resolved.get(ESTIMATOR_KEY):
        found[CodeRef.at(resolved.recipe, ESTIMATOR_KEY)] = roles.require_estimator
    return found


def names(resolved: ResolvedConfig) -> Iterator[Finding]:
    environments = (each.environment for each in interactions(resolved.recipe))
    for named in dict.fromkeys([*_named(resolved), *filter(None, environments)]):
        if not named.is_own:
            yield resolved.at(named.key, "must be FILE.py:name or package.module:name.")
        elif named.lacks_its_file:
            where = "which is not in the working folder or the recipe's."
            yield resolved.at(named.key, f"needs {named.module}, {where}")


def turns(resolved: ResolvedConfig) -> Iterator[Finding]:
    found: list[Finding] = []
    for source in _every_source(resolved):
        found += _turns_of(resolved, source)
    yield from dict.fromkeys(found)


def _has_an_environment(resolved: ResolvedConfig) -> bool:
    return any(each.environment for each in interactions(resolved.recipe))


def _turns_of(resolved: ResolvedConfig, source: Source) -> Iterator[Finding]:
    config, interaction = source.config, interaction_of(source)
    idle = ["environment_kwargs"] if not (interaction and interaction.environment) else []
    if interaction is None:
        idle += ["timeout_seconds", "num_workers", "max_concurrency"]
    for name in (name for name in idle if config.get(name)):
        key, is_kwargs = source.key(name), name == "environment_kwargs"
        if key.startswith("data.default") and (not is_kwargs or _has_an_environment(resolved)):
            level: Level = "note"  # it may be meant for another source
        else:
            level = "error" if is_kwargs else "warning"
        why = "which has no environment" + (
            ". Name one, or remove it" if is_kwargs else ", tools or agent"
        )
        yield resolved.at(key, f"has no effect for {source.path}, {why}.", level)
    if interaction is None:
        return
    if interaction.agent:
        yield from _beside_an_agent(resolved, source)
    is_openenv = interaction.environment and interaction.environment.function == OPENENV
    if is_openenv and not config.get("max_concurrency"):
        text = (
            "plays one episode at a time, as a server has one session by default. Set "
            f"{source.path}.max_concurrency to your server's max_concurrent_envs."
        )
        yield resolved.at(source.key("environment"), text, "warning")
    for index, tool in enumerate(interaction.tools):
        if tool.attribute in (earlier.attribute for earlier in interaction.tools[:index]):
            yield resolved.at(tool.key, f"is the second tool called {tool.attribute}. Rename one.")
    if interaction.tools and resolved.algorithm.max_turns == 1:
        key = resolved.algorithm.key("max_rollout_turns")
        yield resolved.at(key, "leaves no turn after a tool call. Use 2 or more.")
    for reward in rewards_of(source) if interaction.environment else ():
        if reward.name == ENVIRONMENT:
            yield resolved.at(
                reward.key, "is logged under the environment's name. Give it a `name`."
            )


def _beside_an_agent(resolved: ResolvedConfig, source: Source) -> Iterator[Finding]:
    """An agent runs its own tools and writes its own prompts."""
    for name in filter(source.config.get, ("tools", "environment")):
        advice = f"Call it from the agent, and set {source.path}.{name}=null."
        yield resolved.at(source.key(name), f"cannot be used with {source.key(AGENT)}. {advice}")
    for name in filter(source.config.get, ("prompt_file", "system_prompt_file")):
        why = "its agent gets the row, and writes the prompt"
        yield resolved.at(
            source.key(name), f"never reaches the model for {source.path}: {why}.", "warning"
        )


def gdpo(resolved: ResolvedConfig) -> Iterator[Finding]:
    if resolved.get(ESTIMATOR_KEY) != "gdpo":
        return
    key = "grpo.adv_estimator.reward_weights"
    for source in sources(resolved.recipe, "train"):
        own = [reward.name for reward in rewards_of(source)]
        own = sorted(own + [ENVIRONMENT] * bool(source.config.get("environment")))
        if len(own) < 2:
            advice = f"List them under {source.path}.rewards, or use grpo."
            yield resolved.at(ESTIMATOR_KEY, f"needs at least two rewards. {advice}")
        elif len(resolved.get(key) or own) != len(own):
            yield resolved.at(
                key, f"must have a weight for each of {', '.join(own)}, in that order."
            )
    if resolved.get("grpo.reward_shaping.enabled"):
        why = "gdpo takes each reward by itself, and shaping only changes their sum."
        advice = "Set it to false, and add the penalty as a reward of your own."
        yield resolved.at("grpo.reward_shaping.enabled", f"would penalise nothing: {why} {advice}")


def loaded(resolved: ResolvedConfig) -> Iterator[Finding]:
    """Import each piece of user code in a process of its own, and check its signature.

    Only a reward's factory, and the constructor of an environment with tools, are called.
    """
    rewards: dict[CodeRef, Inspection] = {
        reward: None for source in _every_source(resolved) for reward in rewards_of(source)
    }
    for named, inspection in (rewards | _named(resolved)).items():
        if not named.is_own or named.lacks_its_file:
            continue
        found = _load(named, inspection)
        if isinstance(found, Interface):
            yield from _signature(resolved, named, found) if isinstance(named, Reward) else ()
        else:
            yield _not_loaded(resolved, named, found)
    yield from dict.fromkeys(
        finding for source in _every_source(resolved) for finding in _environment(resolved, source)
    )


def _not_loaded(resolved: ResolvedConfig, named: CodeRef, failure: LoadFailure) -> Finding:
    if failure.is_certain:
        return resolved.at(named.key, f"cannot be used: {failure.reason}.")
    message = f"is not checked, as it does not load on this machine: {failure.reason}."
    return resolved.at(named.key, message, "warning")


def _environment(resolved: ResolvedConfig, source: Source) -> list[Finding]:
    interaction = interaction_of(source)
    named = interaction and interaction.environment
    if not (interaction and named and named.is_own) or named.lacks_its_file:
        return []
    try:
        if isinstance(found := probe(resolved.recipe, interaction, _LOADING_SECONDS), LoadFailure):
            return [_not_loaded(resolved, named, found)]
        environment_of(source)
    except InputError as error:
        return error.findings
    return []


def _load(named: CodeRef, inspection: Inspection) -> Interface | LoadFailure:
    try:
        kwargs = named.kwargs if isinstance(named, Reward) else None
        setup = Setup(named.code(), inspection=inspection, factory_kwargs=kwargs)
    except InputError as error:
        return LoadFailure(str(error).rstrip("."), is_certain=True)
    return load_in_a_process(setup, _LOADING_SECONDS)


def _signature(resolved: ResolvedConfig, reward: Reward, interface: Interface) -> Iterator[Finding]:
    try:
        unfilled = Convention.of(interface, reward.style).unfilled
    except InvalidUserCode as error:
        yield resolved.at(reward.key, f"cannot be called: {error}.")
        return
    if unfilled:
        message = f"keeps its own default for {', '.join(unfilled)}. To be given ours, remove that."
        yield resolved.at(reward.key, message, "warning")
