"""Wait for one call on every rank, and name the rank at fault where it does not return."""

import contextlib
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nemo_rl_moe.cluster.host import Failure
from nemo_rl_moe.errors import WorkerError
from nemo_rl_moe.types import Listener

HEALTH = "health"  # the actors' second thread, which answers while the first one works
_POLL_SECONDS = 0.5
_ROOT_CAUSE_SECONDS = 15.0


@dataclass(frozen=True)
class Deadlines:
    silence: float  # for one rank's process to answer at all
    phase: float | None = None  # for the call to end on every rank


def gather(
    ray: Any,
    hosts: Sequence[Any],
    references: Sequence[Any],
    phase: str,
    deadlines: Deadlines,
    listen: Listener | None,
) -> list[Any]:
    """Results by rank. Raises at the first failure, since the other ranks would wait in a collective."""
    pending, results = (
        {reference: rank for rank, reference in enumerate(references)},
        dict[int, Any](),
    )
    pings: dict[int, tuple[Any, float]] = {}
    started = time.monotonic()

    def collect(count: int, timeout: float) -> bool:
        ready = ray.wait(list(pending), num_returns=count, timeout=timeout)[0] if pending else []
        for reference in ready:
            rank = pending.pop(reference)
            try:
                results[rank] = ray.get(reference)
            except ray.exceptions.RayError as error:
                results[rank] = error
        return bool(ready)

    while pending:
        if not collect(1, _POLL_SECONDS):
            for rank, (ping, _) in list(pings.items()):
                if ray.wait([ping], timeout=0)[0]:
                    del pings[rank]
                    with contextlib.suppress(
                        ray.exceptions.RayError
                    ):  # the call itself will report a death
                        if listen and (poll_finished := ray.get(ping)):
                            listen(rank, poll_finished)
            _check_silence(
                {rank: hosts[rank] for rank in pending.values()}, pings, phase, deadlines.silence
            )
            if deadlines.phase and time.monotonic() - started > deadlines.phase:
                raise WorkerError(
                    f"Ranks {sorted(pending.values())} did not finish {phase} in {deadlines.phase:g} s "
                    "(cluster.phase_timeout_seconds), though their processes answer."
                )
        elif any(isinstance(result, Failure | BaseException) for result in results.values()):
            # A dead rank's peers lose their connection, and may say so before Ray reports the death.
            only_echoes = all(
                _is_echo(r) for r in results.values() if isinstance(r, Failure | BaseException)
            )
            collect(len(pending), _ROOT_CAUSE_SECONDS if only_echoes else 2 * _POLL_SECONDS)
            raise _root_cause(results, phase)
    return [results[rank] for rank in range(len(results))]


def _is_echo(result: Any) -> bool:
    """Whether a rank only failed because a peer went away."""
    return isinstance(result, Failure) and bool(
        re.search(r"Connection (closed|reset)|ncclRemoteError", result.summary)
    )


def _check_silence(
    hosts: dict[int, Any], pings: dict[int, tuple[Any, float]], phase: str, limit: float
) -> None:
    for rank, host in hosts.items():
        if rank not in pings:
            pings[rank] = host.ping.options(concurrency_group=HEALTH).remote(), time.monotonic()
        elif time.monotonic() - pings[rank][1] > limit:
            raise WorkerError(
                f"Rank {rank} stopped answering during {phase}: its process was silent for {limit:g} s "
                "(cluster.rank_timeout_seconds)."
            )


def _root_cause(results: dict[int, Any], phase: str) -> WorkerError:
    for rank, result in results.items():
        if isinstance(result, BaseException):
            return WorkerError(
                f"Rank {rank} died during {phase} ({type(result).__name__}): it was killed, its node was lost, or "
                "memory ran out. For memory, lower policy.sequence_packing.train_mb_tokens or the KV cache's "
                "buffer_size_gb, or use activation_checkpointing, logprob_chunk_size or LoRA.",
                str(result),
            )
    failures = [(rank, result) for rank, result in results.items() if isinstance(result, Failure)]
    rank, failure = min(failures, key=lambda pair: _is_echo(pair[1]))
    return failure.as_error(rank, phase)
