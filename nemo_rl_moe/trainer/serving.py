"""Serve a recipe's model, or a checkpoint of it, at the endpoint that trains agents."""

import contextlib
import itertools
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path

import numpy as np

from nemo_rl_moe.chat.template import Chat
from nemo_rl_moe.cluster.in_process import driver_environment
from nemo_rl_moe.config.loading import LoadedRecipe
from nemo_rl_moe.endpoint.server import Endpoint
from nemo_rl_moe.errors import InputError
from nemo_rl_moe.rollout.conversations import run_all
from nemo_rl_moe.rollout.engine import Engine
from nemo_rl_moe.rollout.sessions import MAX_TURNS, Session, Turn
from nemo_rl_moe.trainer.collectors import session_rules
from nemo_rl_moe.trainer.evaluation import open_model
from nemo_rl_moe.trainer.launch import on_demand
from nemo_rl_moe.trainer.prepare import Prepared, prepare
from nemo_rl_moe.trainer.process import stop_requests
from nemo_rl_moe.types import Episode, Request, Sampling, sampling_of


def serve(
    recipe: LoadedRecipe, folder: Path | None, announce: Callable[[Endpoint, str], None]
) -> None:
    """Answer requests until SIGINT or SIGTERM. `announce` gets the endpoint and its key."""
    if recipe.algorithm.scalar_head:
        raise InputError(f"The model of {recipe.name} gives a score, and cannot write a reply.")
    with contextlib.ExitStack() as stack:
        stack.enter_context(driver_environment(recipe.settings))
        run = _with_turns(prepare(recipe, training=False, checkpoint=folder))
        endpoint = stack.enter_context(contextlib.closing(Endpoint(recipe)))
        launcher = on_demand(None, stack, run, None)
        model = open_model(run, folder, launcher)
        engine = stack.enter_context(model.engine(launcher(), model.workers(launcher())))
        stopped = _when_set(stack.enter_context(stop_requests("turn")))
        session = _endless_session(run, engine)
        announce(endpoint, endpoint.admit(session.inbox))
        run_all([session.answer_until(stopped)], engine.work)


def _when_set(event: threading.Event) -> Future[None]:
    future = Future[None]()

    def wait() -> None:
        event.wait()
        future.set_result(None)

    threading.Thread(target=wait, daemon=True).start()
    return future


def _with_turns(run: Prepared) -> Prepared:
    """Have the engine expect what an agent's run would ask of it, whatever the recipe's sources."""
    spec, ignores_eos = run.spec, run.resolved.get("policy.generation.ignore_eos")
    turn_ends = frozenset() if ignores_eos else run.chat_format.stop_tokens(has_turns=True)
    spec = replace(
        spec,
        has_turns=True,
        longest_episode=run.resolved.longest_sequence - 1,
        stop_tokens=spec.stop_tokens | turn_ends,
        tokenizer=run.chat_format.hf.backend_tokenizer,
    )
    return replace(run, spec=spec)


def _endless_session(run: Prepared, engine: Engine) -> Session:
    """A session that samples as validation does, and now and then forgets its turns."""
    generation = run.resolved.settings["policy"]["generation"]
    sampling = sampling_of(generation, validation=True) if run.algorithm.generates else Sampling()
    turns = itertools.count(1)

    def send(request: Request) -> Future[list[Episode]]:
        return engine.send((request.group or 0) % engine.replicas, sampling, request)

    def on_reply(_turn: Turn) -> None:
        if next(turns) % MAX_TURNS == 0:
            session.forget()
        session.inbox.refusals.clear()

    rules = session_rules(run)._replace(max_turns=sys.maxsize)
    request = Request(np.zeros(1, np.int32), (run.algorithm.seed,), range(1), group=0)
    session = Session(rules, Chat(()), request, send, on_reply)
    return session
