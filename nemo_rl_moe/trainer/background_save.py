"""A checkpoint that is written from the ranks' snapshots while training goes on."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from pathlib import Path

from nemo_rl_moe.cluster.workers import WorkerGroup
from nemo_rl_moe.policy.snapshot import SavedShard

WriteShards = Callable[[WorkerGroup, Sequence[Path]], list[SavedShard]]  # one for each rank

_FIRST_POLL_SECONDS, _LAST_POLL_SECONDS = 0.05, 2.0


class BackgroundSave:
    def __init__(self, models: Sequence[WorkerGroup], write: Callable[[WriteShards], None]) -> None:
        """Start `write`, which writes the whole checkpoint, on a thread of its own."""
        self.models = models
        self.is_abandoned = False
        self.poll_now = threading.Event()
        thread = ThreadPoolExecutor(1, "checkpoint")
        self.future = thread.submit(write, self._write_shards)
        thread.shutdown(wait=False)

    def finish(self) -> None:
        """Wait for the save, and raise its error. It calls the ranks, to notice a dead one."""
        while not self.future.done():
            for workers in self.models:
                workers.await_snapshot()
            self.poll_now.set()
            wait([self.future], _FIRST_POLL_SECONDS)
        self.future.result()

    def abandon(self) -> None:
        """Stop the save. It is completed only if every rank has already written its shard."""
        self.is_abandoned = True
        self.poll_now.set()
        wait([self.future])

    def _write_shards(self, workers: WorkerGroup, paths: Sequence[Path]) -> list[SavedShard]:
        shards: dict[int, SavedShard] = {}
        pause = _FIRST_POLL_SECONDS
        while True:
            for rank, answer in enumerate(workers.write_snapshot(paths)):
                if isinstance(answer, str):
                    raise OSError(f"rank {rank}: {answer}")
                if answer:
                    shards[rank] = answer
            if len(shards) == len(paths):
                return [shards[rank] for rank in range(len(paths))]
            if self.is_abandoned:
                raise CancelledError
            if self.poll_now.wait(pause):
                self.poll_now.clear()
            pause = min(2 * pause, _LAST_POLL_SECONDS)
