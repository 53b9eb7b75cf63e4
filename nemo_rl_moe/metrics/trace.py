"""Record timed spans in Chrome's trace format, which Perfetto opens.

`span` may be called anywhere on the driver, from any thread. It records nothing unless a step is
being profiled.
"""

import contextlib
import gzip
import json
import os
import threading
import time
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

Event = dict[str, Any]
# Every piece begins with a comma, so the list begins with an event that shows nothing.
_START = b'{"otherData": {"format_version": 1}, "traceEvents": [{"ph": "M", "name": "start"}'
_END = gzip.compress(b"\n]}\n")


class Track(NamedTuple):
    """A row of the timeline, and the group of rows that it is in. Its spans must nest."""

    group: str
    row: str

    @classmethod
    def of_episode(cls, stream: Sequence[int], sample: int, row: int = 0) -> "Track":
        """A row of one episode, which a request's random stream identifies."""
        _, is_validation, step, prompt = stream
        split = "validation" if is_validation else "rollout"
        name = f"prompt {prompt}, sample {sample}" + (f", row {row + 1}" if row else "")
        return cls(f"episodes of {split} {step}", name)

    @property
    def ids(self) -> Event:
        """The row's numbers. They come from its names, so every process finds the same ones."""
        return {"pid": number_of(self.group), "tid": number_of(f"{self.group}/{self.row}")}


def number_of(name: str) -> int:
    return zlib.crc32(name.encode()) >> 1


def timed(name: str, start: int, end: int, origin: int) -> Event:
    """A span's event. The times are in nanoseconds, and `origin` is that of the trace's start."""
    return {"ph": "X", "name": name, "ts": (start - origin) / 1000, "dur": (end - start) / 1000}


def encode(events: Iterable[tuple[Track, Event]]) -> bytes:
    """Compress events into a piece of a trace file, with the names of their rows."""
    ids: dict[Track, Event] = {}
    lines = []
    for track, event in events:
        if track not in ids:
            ids[track] = track.ids
            for kind, name in zip(("process_name", "thread_name"), track, strict=True):
                lines.append(
                    json.dumps({"ph": "M", "name": kind, "args": {"name": name}} | track.ids)
                )
        lines.append(json.dumps(event | ids[track]))
    return gzip.compress("".join(f",\n{line}" for line in lines).encode(), compresslevel=3)


class Trace:
    """A gzipped trace file, which is a whole JSON document after each recording."""

    recording: ClassVar["Trace | None"] = None

    def __init__(self, path: Path) -> None:
        self.path, self.origin = path, time.time_ns()
        self.spans: list[tuple[Track, Event]] = []
        self.pieces: list[bytes] = []  # what the ranks have encoded

    def write(self) -> None:
        """Append what has been recorded. A gzip file may consist of many compressed pieces."""
        spans, pieces, self.spans, self.pieces = self.spans, self.pieces, [], []
        if not self.path.exists():
            self.path.write_bytes(gzip.compress(_START) + _END)
        with self.path.open("r+b") as file:
            file.seek(-len(_END), os.SEEK_END)
            file.writelines([encode(spans), *pieces, _END])


def add_span(name: str, start: int, track: Track | None = None) -> None:
    """Record a span from `start`, by `time.time_ns`, until now. Its default row is the thread's."""
    if trace := Trace.recording:
        track = track or Track("driver", threading.current_thread().name)
        trace.spans.append((track, timed(name, start, time.time_ns(), trace.origin)))


@contextlib.contextmanager
def span(name: str) -> Iterator[None]:
    """Record the block, if it ends during a step that is being profiled."""
    start = time.time_ns()
    try:
        yield
    finally:
        add_span(name, start)
