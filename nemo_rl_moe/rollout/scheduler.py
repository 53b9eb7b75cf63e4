"""Continuous batching: which prompts and sequences run next. Finished ones leave, and waiting ones take their slots."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from nemo_rl_moe.batch import Request
from nemo_rl_moe.plan.capacity import Capacity
from nemo_rl_moe.rollout.cache import KVCache, Reader


@dataclass(eq=False)
class Draft:
    """A completion in the making."""

    job: "Job"
    member: int
    uniforms: NDArray[np.float64]  # one for each token that it may have
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    route_rows: list[int] | None = None  # in the engine's record, where this one's routes are kept
    stopped: bool = False

    @property
    def finished(self) -> bool:
        return self.stopped or len(self.tokens) == len(self.uniforms)

    @property
    def reader(self) -> Reader:
        return Reader(self.job.slot, len(self.job.request.prompt), self.member, len(self.tokens) - 1)


@dataclass(eq=False)
class Job:
    request: Request
    number: int
    drafts: list[Draft] = field(default_factory=list)
    slot: int = -1
    route_rows: range = range(0)


class Scheduler:
    def __init__(
        self, jobs: Sequence[Job], capacity: Capacity, max_tokens: int, drafts_of: Callable[[Job], list[Draft]]
    ) -> None:
        self.capacity, self.max_tokens, self.drafts_of = capacity, max_tokens, drafts_of
        self.waiting = deque(jobs)
        self.cached: list[Job] = []
        self.ready: deque[Draft] = deque()  # have a first token, and wait for a slot
        self.running: list[Draft] = []

    def admit(self) -> list[Job]:
        """Prompts to prefill now; none where it is time to decode."""
        while self.ready and len(self.running) < self.capacity.sequences:
            self.running.append(self.ready.popleft())
        self.cached = [job for job in self.cached if not all(draft.finished for draft in job.drafts)]
        free = sorted(set(range(self.capacity.prompts)) - {job.slot for job in self.cached}, reverse=True)
        room, tokens, admitted = self.capacity.sequences - len(self.running), 0, list[Job]()
        while self.waiting and free and room > 0:
            tokens += len(self.waiting[0].request.prompt)
            if admitted and tokens > self.max_tokens:
                break
            job = self.waiting.popleft()
            job.slot, job.drafts = free.pop(), self.drafts_of(job)
            room -= len(job.drafts)
            admitted.append(job)
        self.cached += admitted
        return admitted

    def prefilled(self, jobs: Sequence[Job]) -> None:
        self.ready += [draft for job in jobs for draft in job.drafts if not draft.finished]

    def decoded(self, cache: KVCache) -> None:
        alive = [slot for slot, draft in enumerate(self.running) if not draft.finished]
        holes = [slot for slot, draft in enumerate(self.running[: len(alive)]) if draft.finished]
        if holes:
            movers = alive[-len(holes) :]
            cache.move(movers, holes, max(len(self.running[slot].tokens) - 1 for slot in movers))
            for hole, mover in zip(holes, movers, strict=True):
                self.running[hole] = self.running[mover]
        del self.running[len(alive) :]
