"""A check that an engine aborts requests."""

import contextlib
from concurrent.futures import CancelledError

import numpy as np
import pytest

from nemo_rl_moe.cluster.workers import WorkerGroup
from nemo_rl_moe.rollout.ready import GroupEngine
from nemo_rl_moe.trainer.engines import open_engine, running_ahead
from nemo_rl_moe.trainer.policy import Policy
from nemo_rl_moe.trainer.prepare import prepare
from nemo_rl_moe.types import Request, Sampling


def assert_that_requests_are_aborted(recipe, cluster, probe=None):
    """Abort a long completion and a long turn in mid-flight, beside a request that goes on."""
    run, prompt, greedy = prepare(recipe), np.array([1, 2, 3], np.int32), Sampling(temperature=0)
    workers = WorkerGroup(cluster.start(run.spec), run.spec)
    with contextlib.ExitStack() as stack:
        engine = stack.enter_context(open_engine(run, cluster, workers, None))
        engine = stack.enter_context(running_ahead(engine, run))
        engine.update_weights(Policy(workers))
        stale = GroupEngine(engine, 0)
        requests = [Request(prompt, (0,), range(2)), Request(prompt, (1,), range(1), group=7)]
        futures = [stale.send(0, greedy, request) for request in requests]
        other = engine.send(0, greedy, Request(prompt, (2,), range(1), max_tokens=60))
        engine.wait(engine.send(0, greedy, Request(prompt, (3,), range(1), max_tokens=3)))
        stale.abort()
        assert all(future.cancelled() for future in futures)
        with pytest.raises(CancelledError):
            stale.send(0, greedy, requests[1])

        for future in [other, *stale.futures]:
            engine.wait(future)
        whole = other.result()[0].tokens.tolist()
        cut = [episode.tokens.tolist() for future in stale.futures for episode in future.result()]
        assert len(whole) == 60 and len(cut) == 3
        assert all(3 <= len(tokens) < 300 and tokens[:60] == whole[: len(tokens)] for tokens in cut)
        return engine.group.ranks.call(probe, [()]) if probe else None
