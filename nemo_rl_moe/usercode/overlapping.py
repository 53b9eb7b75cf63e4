"""A pool for an `async def` function or a class, with many calls under way at once."""

import itertools
from collections import deque
from concurrent.futures import Future
from typing import Protocol

from nemo_rl_moe.errors import RunError
from nemo_rl_moe.usercode.async_hosts import AsyncHosts
from nemo_rl_moe.usercode.instance_hosts import InstanceHosts
from nemo_rl_moe.usercode.pool import Limits, Pool
from nemo_rl_moe.usercode.process import UserProcess
from nemo_rl_moe.usercode.protocol import Call, IdleSeconds, Interface, Outcome, never_waits


class HostProcess(Protocol):
    """The process in which a slot's calls run."""

    def send(self, call: Call, future: Future[Outcome]) -> None:
        """Start the call without blocking, and give `future` its outcome later."""

    def release(self) -> None:
        """Free the slot that `Hosts.take` reserved."""


class Hosts(Protocol):
    """The processes of a pool."""

    def take(self) -> HostProcess | None:
        """Reserve a slot on a host. If none is free, return None, and call `grant` once one is."""

    def close(self) -> None: ...


class Slot:
    """One of a pool's `limits.concurrency` slots. In a pool for a class, it holds one instance."""

    def __init__(self, pool: "OverlappingPool", host: HostProcess, number: int) -> None:
        self.pool, self.host, self.number = pool, host, number

    def call(self, call: Call, idle_seconds: IdleSeconds = never_waits) -> Future[Outcome]:
        future = self.pool.new_call()
        self.pool.idle_seconds[future] = idle_seconds
        future.add_done_callback(self.pool.idle_seconds.pop)
        self.host.send(call._replace(instance=self.number), future)
        return future

    def release(self) -> None:
        with self.pool.changed:
            self.host.release()
            self.pool.free += 1
        self.pool.grant()


class OverlappingPool(Pool):
    """A pool that grants slots first come, first served. Its `Hosts` decide where each one runs."""

    def __init__(self, title: str, first: UserProcess, limits: Limits) -> None:
        super().__init__(title, first, limits)
        self.numbers = itertools.count()
        self.free = limits.concurrency
        self.waiting: deque[Future[Slot]] = deque()
        loaded = first.await_start()
        self.hosts: Hosts
        with self.changed:  # The hosts' threads must not call `grant` before `hosts` is set.
            if isinstance(loaded, Interface) and loaded.is_class:
                self.hosts = InstanceHosts(self, first, loaded.can_fork, self.grant)
            else:
                self.hosts = AsyncHosts(self, first)

    def submit(self, call: Call) -> Future[Outcome]:
        future = self.new_call()

        def send(granted: Future[Slot]) -> None:
            if not granted.exception():
                slot = granted.result()
                future.add_done_callback(lambda _: slot.release())
                slot.host.send(call, future)

        self.acquire().add_done_callback(send)
        return future

    def acquire(self) -> Future[Slot]:
        future = self.new_future()
        with self.changed:
            self.waiting.append(future)
        self.grant()
        return future

    def grant(self) -> None:
        """Give slots to the waiting requests, for as long as there is room."""
        granted = []
        try:
            with self.changed:
                while self.free and self.waiting and (host := self.hosts.take()):
                    self.free -= 1
                    granted.append((self.waiting.popleft(), Slot(self, host, next(self.numbers))))
        except RunError as error:
            self.fail(error)
        for future, slot in granted:
            self.resolve(future, slot)

    def close(self) -> None:
        super().close()
        self.hosts.close()
