"""The user's functions that `api.train` and `api.sft` call after each step."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType
from typing import Any

from nemo_rl_moe.errors import InputError, RunError
from nemo_rl_moe.trainer.checkpoint_manager import CheckpointManager
from nemo_rl_moe.trainer.recorder import Recorder
from nemo_rl_moe.types import Metrics
from nemo_rl_moe.usercode.loading import describe


class Step:
    """A step that has been trained and validated, and is not yet logged or saved."""

    def __init__(self, metrics: Metrics, recorder: Recorder, callbacks: "Callbacks") -> None:
        self._metrics, self._callbacks = metrics, callbacks
        self._episodes = dict(recorder.episodes)

    @property
    def number(self) -> int:
        return self._metrics["step"]

    @property
    def metrics(self) -> Mapping[str, Any]:
        return MappingProxyType(self._metrics)

    @cached_property
    def episodes(self) -> list[dict[str, Any]]:
        """Every episode that the step sampled for training. Supervised training has none."""
        return self._episodes.get((self.number, "train"), list)()

    @cached_property
    def validation_episodes(self) -> list[dict[str, Any]]:
        """The episodes of the validation after this step, if there was one."""
        return self._episodes.get((self.number, "validation"), list)()

    def log(self, name: str, value: float) -> None:
        """Add a metric of your own to the step's."""
        if not isinstance(name, str) or name in self._metrics or name == "format_version":
            raise InputError(f"{name!r} is taken, or is not a text. Log under another name.")
        self._metrics[name] = float(value)

    def save(self) -> None:
        """Save a checkpoint of this step."""
        if self._callbacks.checkpoints.store is None:
            raise InputError("Step.save() needs checkpointing.enabled=true.")
        self._callbacks.checkpoints.is_requested = True

    def stop(self) -> None:
        """End the run after this step, which is saved where checkpointing is on."""
        self._callbacks.stop.set()


Callback = Callable[[Step], object]


@dataclass
class Callbacks:
    functions: Sequence[Callback]
    checkpoints: CheckpointManager
    stop: threading.Event

    def after_step(self, metrics: Metrics, recorder: Recorder) -> None:
        """Call each callback. An exception becomes a RunError, so that the step is still saved."""
        for function in self.functions:
            try:
                function(Step(metrics, recorder, self))
            except Exception as error:
                raise RunError(
                    f"A callback failed after step {metrics['step']}: {describe(error)}"
                ) from error
