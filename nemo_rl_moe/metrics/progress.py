"""The terminal: a bar where there is one, and a line now and then in a log file."""

import time
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from nemo_rl_moe.batch import Group
from nemo_rl_moe.errors import inert

_LINE_SECONDS = 5.0


class Display:
    def __init__(self, quiet: bool = False, to_stderr: bool = False, with_bar: bool = True) -> None:
        self.console = Console(
            quiet=quiet, stderr=to_stderr, markup=False, highlight=False, emoji=False, soft_wrap=True
        )
        columns = (TextColumn("step"), MofNCompleteColumn(), BarColumn(), TextColumn("{task.description}"))
        self.bar = Progress(
            *columns, console=self.console, disable=quiet or not (with_bar and self.console.is_terminal)
        )
        self.task = self.bar.add_task("")
        self.total, self.done, self.started, self.last_line = 0, 0, 0.0, 0.0

    def say(self, text: str) -> None:
        self.console.print(inert(text))

    def samples(self, groups: Sequence[Group]) -> None:
        for group in groups:
            self.say(f"--- {group.prompt.text}{group.texts[0]}\n--- reward {group.rewards[0]:.3g}")

    def start(self, total: int, completed: int) -> None:
        self.total, self.done, self.started = total, 0, time.monotonic()
        self.bar.reset(self.task, total=total, completed=completed)
        self.bar.start()

    def step(self, metrics: Mapping[str, Any]) -> None:
        self.done += 1
        step, now = metrics["step"], time.monotonic()
        left = timedelta(seconds=round((now - self.started) / self.done * max(self.total - step, 0)))
        text = f"reward {metrics['train/reward']:.3f}  grad norm {metrics['train/grad_norm']:.3g}  {left} left"
        self.bar.update(self.task, completed=step, description=text)
        if self.bar.disable and (now - self.last_line >= _LINE_SECONDS or step == self.total):
            self.say(f"step {step}/{self.total}  {text}")
            self.last_line = now

    def stop(self) -> None:
        if not self.bar.disable:
            self.bar.stop()
