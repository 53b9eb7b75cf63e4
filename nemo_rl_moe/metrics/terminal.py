"""Show the package's log on the terminal, with a progress bar where there is room for one."""

import contextlib
import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from nemo_rl_moe.errors import inert
from nemo_rl_moe.metrics.curves import headline
from nemo_rl_moe.redaction import scrub

logger = logging.getLogger(__name__)

_PACKAGE = logging.getLogger("nemo_rl_moe")
_SECONDS_BETWEEN_LINES = 5.0


@contextlib.contextmanager
def _logging_to(handlers: Sequence[logging.Handler]) -> Iterator[None]:
    """Send the package's log to `handlers`, and not to the root logger, which would repeat it.

    They replace the handlers of an enclosing block. A handler that the application added stays.
    """
    earlier, level, propagate = _PACKAGE.handlers, _PACKAGE.level, _PACKAGE.propagate
    kept = [each for each in earlier if not isinstance(each, _Printer | _WarningCollector)]
    _PACKAGE.handlers, _PACKAGE.propagate = [*kept, *handlers], False
    _PACKAGE.setLevel(logging.INFO)
    try:
        yield
    finally:
        _PACKAGE.handlers, _PACKAGE.propagate = earlier, propagate
        _PACKAGE.setLevel(level)


class _Printer(logging.Handler):
    def __init__(self, console: Console) -> None:
        super().__init__()
        self.console = console

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        self.console.print(prefix + inert(record.getMessage()))


class _WarningCollector(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(scrub(record.getMessage()))


@contextlib.contextmanager
def terminal(quiet: bool = False, stderr: bool = False) -> Iterator[Console]:
    """Print the log as plain text in the block. Yields the console, for a progress bar to share."""
    console = Console(
        quiet=quiet, stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True
    )
    with _logging_to([_Printer(console)]):
        yield console


@contextlib.contextmanager
def collected_warnings() -> Iterator[list[str]]:
    """Gather the log's warnings in a list, and print nothing."""
    collector = _WarningCollector()
    with _logging_to([collector]):
        yield collector.messages


def percent(share: float) -> str:
    """Format a share as a percentage, which reads 0% only if the share is exactly 0."""
    return f"{100 * share:.3g}%"


class ProgressBar:
    """Shows a run's progress: a bar on a terminal, or a line every few seconds in a log file."""

    def __init__(self, console: Console, as_lines: bool = False) -> None:
        as_lines = as_lines or console.quiet or not console.is_terminal
        self.bar = Progress(
            TextColumn("step"),
            MofNCompleteColumn(),
            BarColumn(),
            TextColumn("{task.description}"),
            console=console,
            disable=as_lines,
        )
        self.task = self.bar.add_task("")
        self.total = self.done = 0
        self.started = self.last_line = 0.0

    def start(self, total: int, completed: int) -> None:
        self.total, self.done, self.started = total, 0, time.monotonic()
        self.bar.reset(self.task, total=total, completed=completed)
        self.bar.start()

    def step(self, metrics: Mapping[str, Any]) -> None:
        self.done += 1
        step, now = metrics["step"], time.monotonic()
        seconds_a_step = (now - self.started) / self.done
        left = timedelta(seconds=round(seconds_a_step * max(self.total - step, 0)))
        name = headline(metrics)
        text = f"{name} {metrics[f'train/{name}']:.3f}  "
        if (accuracy := metrics.get("train/accuracy")) is not None:
            text += f"accuracy {accuracy:.3f}  "
        if unscored := metrics.get("train/unscored"):
            text += f"unscored {percent(unscored)}  "
        if (norm := metrics.get("train/grad_norm")) is not None:
            text += f"grad norm {norm:.3g}  "
        text += f"{left} left"
        self.bar.update(self.task, completed=step, description=text)
        is_due = now - self.last_line >= _SECONDS_BETWEEN_LINES or step == self.total
        if self.bar.disable and is_due:
            logger.info(f"step {step}/{self.total}  {text}", extra={"is_progress": True})
            self.last_line = now

    def stop(self) -> None:
        if not self.bar.disable:
            self.bar.stop()
