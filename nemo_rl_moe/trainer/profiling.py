"""Profile the steps of `logger.profile_steps`: the driver's spans, and each rank's operations."""

import contextlib
import itertools
import json
import logging
import tempfile
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from nemo_rl_moe.cluster.host import name_of
from nemo_rl_moe.cluster.workers import Launcher, Poll, Ranks
from nemo_rl_moe.metrics.trace import Event, Trace, Track, encode, number_of, span, timed
from nemo_rl_moe.policy.worker import Worker
from nemo_rl_moe.spec.policy_spec import PolicySpec

if TYPE_CHECKING:  # the ranks import this module, and need none of the driver's
    from nemo_rl_moe.trainer.prepare import Prepared

logger = logging.getLogger(__name__)

T = TypeVar("T")
# Generation takes a forward pass for each token. All of a long rollout's would not fit in memory.
_GENERATION_PASSES = 32
_CLOCK_READINGS = 3


class Profiler:
    """Switches the trace on for the chosen steps, and writes it after each."""

    def __init__(self, run: "Prepared", folder: Path) -> None:
        cfg, last_step = run.resolved.settings["logger"], run.steps
        self.roles = [
            name for name, own in run.roles.items() if own.resolved.as_role.role.resources
        ]
        self.steps, self.ranks = set(cfg["profile_steps"] or ()), cfg["profile_ranks"]
        if late := sorted(step for step in self.steps if step > last_step):
            logger.warning(
                f"logger.profile_steps has {late}, but the run ends at step {last_step}."
            )
        most = run.resolved.placement.ranks
        if absent := [rank for rank in self.ranks or () if rank >= most]:
            logger.warning(f"logger.profile_ranks has {absent}, but the last rank is {most - 1}.")
        names = itertools.chain(["trace"], (f"trace-{n}" for n in itertools.count(2)))
        paths = (folder / f"{name}.json.gz" for name in names)
        self.trace = Trace(next(path for path in paths if not path.exists()))
        self.step = 0

    def watching(self, launcher: Launcher) -> Launcher:
        """Wrap a launcher, to profile the calls to its ranks."""
        return _ProfiledLauncher(launcher, self, "policy") if self.steps else launcher

    def over(self, batches: Iterator[T], after: int) -> Generator[T, None, None]:
        """Yield the batches that follow step `after`. A step lasts until the next is asked for."""
        for self.step in itertools.count(after + 1):
            with self._recording() if self.step in self.steps else contextlib.nullcontext():
                with span("waiting for the batch"):
                    batch = next(batches, None)
                if batch is None:
                    return
                yield batch

    @contextlib.contextmanager
    def _recording(self) -> Iterator[None]:
        Trace.recording = self.trace
        try:
            with span(f"step {self.step}"):
                yield
        finally:
            Trace.recording = None
            try:
                self.trace.write()
                logger.info(f"Step {self.step} is in {self.trace.path}, which Perfetto opens.")
            except OSError as error:
                logger.warning(f"{self.trace.path} cannot be written: {error.strerror}.")


@dataclass
class _ProfiledLauncher:
    launcher: Launcher
    profiler: Profiler
    name: str  # of what its ranks hold

    def start(self, spec: PolicySpec, heed_memory: Callable[[int], None] | None = None) -> Any:
        return _ProfiledRanks(self.launcher.start(spec, heed_memory), self.name, self.profiler)

    def non_colocated(self) -> Launcher:
        return _ProfiledLauncher(self.launcher.non_colocated(), self.profiler, "engine")

    def for_role(self, index: int) -> Launcher:
        name = self.profiler.roles[index]
        return _ProfiledLauncher(self.launcher.for_role(index), self.profiler, name)

    def call_bare(
        self, function: Callable[..., T], arguments: Sequence[tuple[Any, ...]]
    ) -> list[T]:
        return self.launcher.call_bare(function, arguments)


class _ProfiledRanks:
    """Ranks whose calls run under torch's profiler during a profiled step."""

    def __init__(self, ranks: Ranks, name: str, profiler: Profiler) -> None:
        self.ranks, self.name, self.profiler = ranks, name, profiler
        self.peek, self.rendezvous, self.vacate = ranks.peek, ranks.rendezvous, ranks.vacate
        self.leads: list[int] = []  # how far each rank's clock is ahead of the driver's
        self.clocks_read_in = self.generated_in = 0  # steps

    def call(
        self,
        function: Callable[..., T],
        arguments: Sequence[tuple[Any, ...]],
        poll: Poll | None = None,
    ) -> list[T]:
        step, chosen = self.profiler.step, self.profiler.ranks
        if (trace := Trace.recording) is None:
            return self.ranks.call(function, arguments, poll)
        if self.clocks_read_in != step:
            self.leads, self.clocks_read_in = clock_leads(self.ranks, len(arguments)), step
        # Of an engine that generates in time slices, only a step's first slice has its operations.
        is_repeat = function is Worker.generate and self.generated_in == step
        if function is Worker.generate:
            self.generated_in = step
        orders = [
            _Order(
                f"{self.name} rank {rank}",
                trace.origin + lead,
                with_operations=not is_repeat and (chosen is None or rank in chosen),
            )
            for rank, lead in enumerate(self.leads)
        ]
        ordered = [(order, *own) for order, own in zip(orders, arguments, strict=True)]
        with span(name_of(function)):
            results, pieces = zip(*self.ranks.call(_Profiled(function), ordered, poll), strict=True)
        trace.pieces.extend(pieces)
        return list(results)


def _clock(_worker: Worker) -> int:
    return time.time_ns()


def clock_leads(ranks: Ranks, count: int) -> list[int]:
    """How far each rank's clock is ahead of the driver's, in nanoseconds.

    A rank reads its clock between a call's start and its end, which bounds its lead. This takes the
    smallest lead within those bounds, so clocks that already agree are left alone.
    """
    leads = [0] * count
    for _ in range(_CLOCK_READINGS):
        sent = time.time_ns()
        readings = ranks.call(_clock, [()] * count)
        answered = time.time_ns()
        leads = [
            min(max(lead, reading - answered), reading - sent)
            for lead, reading in zip(leads, readings, strict=True)
        ]
    return leads


@dataclass(frozen=True)
class _Order:
    """How one rank is to profile one call."""

    group: str  # the rank's name in the trace
    origin: int  # the trace's start, by the rank's clock
    with_operations: bool


class _Profiled:
    """A function for the ranks, which also returns the call's piece of the trace."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.__name__ = function, function.__name__

    def __call__(self, worker: Worker, order: _Order, *arguments: Any) -> tuple[Any, bytes]:
        with contextlib.ExitStack() as profiling:
            profile = None
            if order.with_operations and hasattr(worker, "model"):  # vLLM's own ranks have none
                profile = profiling.enter_context(_torch_profiler(worker))
                if self.function is Worker.generate:
                    _close_after_some_passes(worker, profiling)
            start = time.time_ns()
            result = self.function(worker, *arguments)
            end = time.time_ns()
        operations = encode(_operations(profile, order, start)) if profile else b""
        calls = [timed(name_of(self.function), start, end, order.origin)]
        if profile:
            calls.append(timed("exporting the profile", end, time.time_ns(), order.origin))
        return result, operations + encode((Track(order.group, "calls"), each) for each in calls)


def _torch_profiler(worker: Worker) -> Any:
    from torch.profiler import ProfilerActivity, profile

    on_gpu = [ProfilerActivity.CUDA] if worker.device.type == "cuda" else []
    return profile(activities=[ProfilerActivity.CPU, *on_gpu])


def _close_after_some_passes(worker: Worker, profiling: contextlib.ExitStack) -> None:
    passes = itertools.count()

    def count(*_: Any) -> None:
        if next(passes) == _GENERATION_PASSES:
            profiling.close()

    profiling.enter_context(worker.model.gpt.register_forward_pre_hook(count))


def _operations(profile: Any, order: _Order, start: int) -> Iterable[tuple[Track, Event]]:
    """The events of torch's profiler, on the trace's clock and in the rank's rows."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        profile.export_chrome_trace(str(path))
        document = json.loads(path.read_text(encoding="utf-8", errors="replace"), strict=False)
    events, shift = document["traceEvents"], document["baseTimeNanoseconds"] - order.origin
    rows = {
        (each["pid"], each["tid"]): Track(order.group, each["args"]["name"].strip())
        for each in events
        if each["name"] == "thread_name"
    }
    # An arrow, as from a launch to its kernel, joins events of one id, which other calls use too.
    arrows = number_of(f"{order.group} {start}") << 22
    for event in events:
        if event["ph"] != "M" and (track := rows.get((event["pid"], event["tid"]))):
            event["ts"] = (round(event["ts"] * 1000) + shift) / 1000
            if "id" in event:
                event["id"] = arrows + event["id"] % 2**22
            yield track, event
