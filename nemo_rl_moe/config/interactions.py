"""The settings of a data source's tools and environment, or agent, which act between turns."""

from dataclasses import dataclass, field
from typing import Any

from nemo_rl_moe.config.datasets import Source, sources
from nemo_rl_moe.config.functions import CodeRef
from nemo_rl_moe.config.loading import LoadedRecipe

OPENENV = "nemo_rl_moe.envs.openenv:OpenEnv"
AGENT = "agent"  # the key, and the name of the reward that an agent returns
_CALL_SECONDS, _AGENT_SECONDS = 30.0, 600.0


@dataclass(frozen=True)
class Interaction:
    """A multi-turn source's tools and environment, or agent, and the limits on their processes."""

    tools: tuple[CodeRef, ...]
    environment: CodeRef | None
    environment_kwargs: dict[str, Any] = field(hash=False)
    timeout: float  # seconds for one call
    workers: int
    max_concurrency: int | None
    agent: CodeRef | None = None


def interaction_of(source: Source) -> Interaction | None:
    """Read what acts between a source's turns. Returns None if its episodes have only one."""
    recipe, config = source.recipe, source.config
    count = len(config.get("tools") or ())
    tools = tuple(CodeRef.at(recipe, f"{source.key('tools')}.{i}") for i in range(count))
    environment, agent = (
        CodeRef.at(recipe, source.key(name)) if config.get(name) else None
        for name in ("environment", AGENT)
    )
    if not (recipe.algorithm.generates and (tools or environment or agent)):
        return None
    # An OpenEnv server takes one session unless it was set up for more, and refuses the rest.
    default_concurrency = 1 if environment and environment.function == OPENENV else None
    return Interaction(
        tools,
        environment,
        config.get("environment_kwargs") or {},
        timeout=config.get("timeout_seconds") or (_AGENT_SECONDS if agent else _CALL_SECONDS),
        workers=config.get("num_workers") or 2,
        max_concurrency=config.get("max_concurrency") or default_concurrency,
        agent=agent,
    )


def interactions(recipe: LoadedRecipe) -> list[Interaction]:
    every = sources(recipe, "train") + sources(recipe, "validation")
    return list(dict.fromkeys(filter(None, map(interaction_of, every))))
