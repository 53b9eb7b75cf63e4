"""Adapt an agent's function to the process that it runs in, which it shares or has to itself.

This runs in that process. Many agents cannot share one, for example because they put their key in
a global variable. One episode's requests would then be taken for another's.
"""

import asyncio
import inspect
import os
import re
import sys
from collections.abc import Callable
from typing import Any

from nemo_rl_moe.usercode.loading import InvalidUserCode
from nemo_rl_moe.usercode.roles import agent_arguments

KEY_PREFIX = "sk-episode-"
CANNOT_SHARE = "it cannot share a process, as "
# The modules in which libraries keep a default key or client.
_DEFAULTS = ("openai", "agents.models._openai_shared", "litellm")
# How `signal` and `asyncio` refuse a call from any other thread than the main one.
_WRONG_THREAD = re.compile("only works in main thread|no current event loop in thread")

Agent = Callable[..., Any]


def in_a_shared_process(agent: Agent) -> Agent:
    """Return an `async def` function, which gives each episode of a plain agent a thread."""
    folder = os.getcwd()

    async def run(*arguments: Any) -> Any:
        args, kwargs = agent_arguments(agent, *arguments)
        try:
            if inspect.iscoroutinefunction(agent):
                return await agent(*args, **kwargs)
            value = await asyncio.to_thread(agent, *args, **kwargs)
            return await value if inspect.isawaitable(value) else value
        except (ValueError, RuntimeError) as error:
            if _WRONG_THREAD.search(str(error)):
                raise InvalidUserCode(f"{CANNOT_SHARE}it needs the main thread") from None
            raise
        finally:
            if place := _global_with_a_key(agent):
                raise InvalidUserCode(f"{CANNOT_SHARE}it keeps its key in {place}")
            if os.getcwd() != folder:
                raise InvalidUserCode(f"{CANNOT_SHARE}it changes the working folder")

    return run


def in_its_own_process(agent: Agent) -> type:
    """Return a class, as each instance of one gets a process."""

    class Episode:
        def __call__(self, *arguments: Any) -> Any:
            args, kwargs = agent_arguments(agent, *arguments)
            return agent(*args, **kwargs)

    return Episode


def _global_with_a_key(agent: Agent) -> str | None:
    """Name a global variable that holds any episode's key, or a client with such a key."""
    modules = (*_DEFAULTS, getattr(agent, "__module__", ""))
    spaces = {name: vars(sys.modules[name]) for name in modules if name in sys.modules}
    for space, variables in {"os.environ": os.environ, **spaces}.items():
        for name, value in list(variables.items()):
            # Any other access to a lazy object, as `openai.chat` is, would load it.
            key = inspect.getattr_static(value, "api_key", None) if _is_a_client(value) else value
            if type(key) is str and key.startswith(KEY_PREFIX):
                return f"{name} of {space}"
    return None


def _is_a_client(value: Any) -> bool:
    return type(value).__name__.endswith("OpenAI")
