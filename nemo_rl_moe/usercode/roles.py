"""Check that user code fits its role: loss, advantage estimator, agent or tool.

Each function raises InvalidUserCode if it does not.
"""

import inspect
from typing import Any

from nemo_rl_moe.usercode.loading import InvalidUserCode

_AGENT_PARAMETERS = "row", "base_url", "api_key"


def require_arguments(function: Any, title: str, *args: str, **kwargs: Any) -> None:
    signature = inspect.signature(function)
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        takes, given = ", ".join(signature.parameters), ", ".join([*args, *kwargs])
        raise InvalidUserCode(f"{title} takes ({takes}), and is called with ({given})") from None


def require_loss(function: Any) -> None:
    require_arguments(function, "it", "inputs")


def require_estimator(function: Any) -> None:
    require_arguments(function, "it", "rewards")


def require_agent(function: Any) -> None:
    if inspect.isclass(function):
        raise InvalidUserCode("it is a class, and must be a function of (row, base_url, api_key)")
    args, kwargs = agent_arguments(function, *_AGENT_PARAMETERS)
    require_arguments(function, "it", *args, **kwargs)


def agent_arguments(agent: Any, *values: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Pass the row, the address and the key in order, unless the agent's names say otherwise."""
    parameters = inspect.signature(agent).parameters
    in_order = [name for name, each in parameters.items() if each.kind != each.KEYWORD_ONLY]
    if not {"base_url", "api_key"} <= set(parameters) or in_order[1:3] == ["base_url", "api_key"]:
        return values, {}
    named = dict(zip(_AGENT_PARAMETERS, values, strict=True))
    return (() if "row" in parameters else (named.pop("row"),)), named


def tool_schema(function: Any) -> dict[str, Any]:
    """Build a tool's JSON schema, which the chat template shows the model."""
    from transformers.utils import get_json_schema

    try:
        return get_json_schema(function)
    except Exception as error:  # the library raises many kinds
        raise InvalidUserCode(
            f"it has no schema: {error}\n  A tool needs an annotation on each argument, and a "
            "docstring that describes each under `Args:`"
        ) from None
