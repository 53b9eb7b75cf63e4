"""The processes of a recipe's tools and environments."""

import contextlib
import os
import sys
from collections.abc import Collection
from concurrent.futures import Future
from inspect import Signature

from nemo_rl_moe.chat.tool_calls import ToolCall
from nemo_rl_moe.config.environments import probe
from nemo_rl_moe.config.functions import CodeRef
from nemo_rl_moe.config.interactions import Interaction, interactions
from nemo_rl_moe.config.loading import LoadedRecipe
from nemo_rl_moe.envs.results import as_text, content
from nemo_rl_moe.errors import RecipeError
from nemo_rl_moe.usercode.environments import EnvironmentInterface, taking_steps, with_tools
from nemo_rl_moe.usercode.overlapping import OverlappingPool, Slot
from nemo_rl_moe.usercode.pool import Limits, Pool
from nemo_rl_moe.usercode.process import UserProcess
from nemo_rl_moe.usercode.protocol import Call, Interface, LoadFailure, Outcome, Setup
from nemo_rl_moe.usercode.serial import SerialPool

_PLAIN_TOOL_CONCURRENCY, _ASYNC_TOOL_CONCURRENCY = 32, 256


class InteractionPools:
    """One process pool for each tool and each environment of a recipe."""

    def __init__(self, recipe: LoadedRecipe) -> None:
        """Start the pools. Raises RecipeError if a tool or an environment cannot be loaded."""
        self.recipe = recipe
        self.tools: dict[Interaction, dict[str, Pool]] = {}  # by the name that the model calls
        self.signatures: dict[Pool, Signature] = {}  # each tool's signature
        self.environments: dict[Interaction, OverlappingPool] = {}
        self.interfaces: dict[Interaction, EnvironmentInterface] = {}  # of those environments
        self.stack = contextlib.ExitStack()
        with self.stack:
            for each in interactions(recipe):
                self.tools[each] = {tool.attribute: self._tool(tool, each) for tool in each.tools}
                if each.environment:
                    self.environments[each] = self._environment(each.environment, each)
            self.stack = self.stack.pop_all()

    def methods(self, interaction: Interaction) -> Collection[str]:
        """The names of the tools that are methods of the interaction's environment."""
        return self.interfaces[interaction].tools if interaction.environment else ()

    def call_tool(
        self, interaction: Interaction, call: ToolCall, instance: Slot | None
    ) -> Future[Outcome]:
        """Start a call. Those of the episode's `instance` run one after another."""
        tools, methods = self.tools[interaction], self.methods(interaction)
        if instance and call.name in methods and not call.fault:
            return instance.call(
                Call(content, (call.name, call.arguments), {}, "call", may_raise=True)
            )
        if call.name in tools and not call.fault:
            return tools[call.name].submit(Call(as_text, (), call.arguments))
        fault = (
            call.fault or f"there is no tool {call.name:.80}, only {', '.join([*tools, *methods])}"
        )
        future: Future[Outcome] = Future()
        future.set_result(Outcome(None, "error", fault))
        return future

    def is_well_formed(self, interaction: Interaction, call: ToolCall) -> bool:
        """Whether the call names a tool, and has the arguments that the tool takes."""
        if call.name in self.methods(interaction) and not call.fault:
            return self.interfaces[interaction].accepts(call.name, call.arguments)
        if call.fault or call.name not in self.tools[interaction]:
            return False
        try:
            self.signatures[self.tools[interaction][call.name]].bind(**call.arguments)
        except TypeError:
            return False
        return True

    def close(self) -> None:
        self.stack.close()

    def _tool(self, tool: CodeRef, each: Interaction) -> Pool:
        title = f"The tool {tool.function}"
        first, interface = self._start(title, tool, Setup(tool.code(), each.timeout))
        default = _ASYNC_TOOL_CONCURRENCY if interface.is_async else _PLAIN_TOOL_CONCURRENCY
        limits = Limits(_processes(each), each.max_concurrency or default)
        pool = (OverlappingPool if interface.is_async else SerialPool)(title, first, limits)
        self.signatures[pool] = interface.signature
        self.stack.callback(pool.close)
        return pool

    def _environment(self, named: CodeRef, each: Interaction) -> OverlappingPool:
        title, options = f"The environment {named.function}", each.environment_kwargs
        interface = probe(self.recipe, each)
        assert isinstance(interface, EnvironmentInterface), "opening the data has checked it"
        self.interfaces[each] = interface
        adapter = taking_steps if interface.takes_steps else with_tools
        first, _ = self._start(
            title, named, Setup(named.code(), each.timeout, options, adapter=adapter)
        )
        limits = Limits(_processes(each), each.max_concurrency or sys.maxsize)
        pool = OverlappingPool(title, first, limits)
        self.stack.callback(pool.close)
        return pool

    def _start(self, title: str, named: CodeRef, setup: Setup) -> tuple[UserProcess, Interface]:
        process = UserProcess(setup)
        self.stack.callback(process.end)
        if isinstance(loaded := process.await_start(), LoadFailure):
            message = f"{title} could not be started: {loaded.reason}"
            raise RecipeError([self.recipe.finding("error", named.key, message)])
        return process, loaded


def _processes(interaction: Interaction) -> int:
    return min(interaction.workers, os.cpu_count() or 1)
