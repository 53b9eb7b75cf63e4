"""The two kinds of environment, as the process that hosts one sees them.

One takes steps: it has `reset(row)` and `step(action)`, and gets each turn's text. The other has
tools, as TRL's `environment_factory` does: `reset(**row)`, perhaps `get_reward()`, and public
methods that the model calls.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from nemo_rl_moe.usercode.loading import InvalidUserCode, UserCode
from nemo_rl_moe.usercode.roles import require_arguments, tool_schema

_RESERVED = ("reset", "get_reward")
_KINDS = (
    "it must be a class with the methods reset(row) and step(action), or make an object with "
    "reset(**row) whose other public methods are tools"
)


@dataclass(frozen=True)
class EnvironmentInterface:
    """What the driver knows of an environment."""

    takes_steps: bool
    has_a_reward: bool = True
    tools: Mapping[str, Any] = field(default_factory=dict)  # their schemas, by name

    @property
    def separator(self) -> str:
        """What stands between the prompt and the first observation. TRL puts nothing there."""
        return "\n\n" if self.takes_steps else ""

    def accepts(self, tool: str, arguments: Mapping[str, Any]) -> bool:
        parameters = self.tools[tool]["function"]["parameters"]
        return {*parameters.get("required", ())} <= {*arguments} <= {*parameters["properties"]}


def inspect_environment(options: Mapping[str, Any], factory: Any) -> EnvironmentInterface:
    """Tell an environment's kind and tools. Raises InvalidUserCode if it is of neither kind.

    One with tools is constructed for this, as it may only learn of them then, from a server.
    """
    if inspect.isclass(factory) and not hasattr(factory, "reset"):
        raise InvalidUserCode(_KINDS)
    require_arguments(factory, "its constructor, which gets environment_kwargs,", **options)
    if _takes_steps(factory):
        for name, argument in (("reset", "row"), ("step", "action")):
            if inspect.isfunction(inspect.getattr_static(factory, name)):
                require_arguments(getattr(factory, name), f"its {name}", "self", argument)
        return EnvironmentInterface(takes_steps=True)

    instance, tools = factory(**options), {}
    if not hasattr(instance, "reset"):
        raise InvalidUserCode(_KINDS)
    # On the instance, `getmembers` would evaluate the properties.
    for name, _ in inspect.getmembers(type(instance), inspect.isfunction):
        if name not in _RESERVED and not name.startswith("_"):
            tools[name] = _method_schema(instance, name)
    return EnvironmentInterface(False, hasattr(instance, "get_reward"), tools)


def _takes_steps(factory: Any) -> bool:
    """Whether a class's `step` takes the turns. Beside TRL's kind of `reset`, it may be a tool."""
    if not (hasattr(factory, "step") and hasattr(factory, "reset")):
        return False
    names, takes_any = _keywords(factory.reset)
    if "row" in names or not takes_any:
        return True
    try:
        tool_schema(factory.step)
    except InvalidUserCode:
        return True
    return False


def _keywords(function: Any) -> tuple[set[str], bool]:
    """The names of a function's parameters, and whether it takes any other keyword too."""
    parameters = inspect.signature(function).parameters
    return set(parameters), any(each.kind is each.VAR_KEYWORD for each in parameters.values())


def _method_schema(instance: Any, name: str) -> dict[str, Any]:
    try:
        return tool_schema(getattr(instance, name))
    except InvalidUserCode as error:
        raise InvalidUserCode(
            f"its public method {name} is a tool, and {error}. If it is no tool, call it _{name}"
        ) from None


class _Episode:
    """An environment's instance during one episode. The driver calls these methods."""

    instance: Any

    def judge(
        self, reward: UserCode, factory_kwargs: Mapping[str, Any] | None, arguments: dict[str, Any]
    ) -> Any:
        """Call a TRL reward that takes `environments`, on this episode alone."""
        if (key := repr((reward, factory_kwargs))) not in _rewards:
            loaded = reward.load()
            _rewards[key] = loaded if factory_kwargs is None else loaded(**factory_kwargs)
        return _rewards[key](**arguments | {"environments": [self.instance]})


_rewards: dict[str, Callable[..., Any]] = {}  # those that this process has loaded


def taking_steps(cls: type) -> type:
    """Adapt an environment that takes steps. Each episode constructs it anew."""

    class Episode(_Episode):
        def __init__(self, **options: Any) -> None:
            self.instance = cls(**options)

        def __getattr__(self, name: str) -> Any:
            return getattr(self.instance, name)

    return Episode


def with_tools(factory: Callable[..., Any]) -> type:
    """Adapt an environment with tools. As in TRL, one instance serves episode after episode."""

    class Episode(_Episode):
        def __init__(self, **options: Any) -> None:
            if not hasattr(Episode, "instance"):
                Episode.instance = factory(**options)

        def reset(self, row: Mapping[str, Any]) -> Any:
            names, takes_any = _keywords(self.instance.reset)
            columns = {name: each for name, each in row.items() if takes_any or name in names}
            return self.instance.reset(**({"row": row} if "row" in names else {}) | columns)

        def call(self, method: str, arguments: Mapping[str, Any]) -> Any:
            return getattr(self.instance, method)(**arguments)

    return Episode
