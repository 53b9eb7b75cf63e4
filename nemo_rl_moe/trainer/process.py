"""Lock a run's folders, and catch the signals that ask it to stop."""

import contextlib
import fcntl
import logging
import signal
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nemo_rl_moe.errors import InputError

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def sole_use(folder: Path, key: str) -> Iterator[None]:
    """Lock a folder. The lock ends with the process, however that ends, so it is never stale."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / ".lock").open("a")
    except OSError as error:
        raise InputError(
            f"{key} = {folder} cannot be written: {error.strerror}. Name another folder."
        ) from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(
                f"Another run is using {folder}. Wait for it, or name another {key}."
            ) from None
        except OSError:
            pass  # some cluster file systems are mounted without locks
        yield


@contextlib.contextmanager
def stop_requests(unit: str = "step") -> Iterator[threading.Event]:
    """Yield an event that the first SIGINT or SIGTERM sets. A second raises KeyboardInterrupt.

    Enter it after Ray has set its own handler.
    """
    asked = threading.Event()

    def on_signal(number: int, _frame: Any) -> None:
        if asked.is_set():
            raise KeyboardInterrupt
        asked.set()
        logger.info(
            f"{signal.Signals(number).name}: stopping at the end of this {unit}. Send it again "
            "to abort."
        )

    on_main_thread = threading.current_thread() is threading.main_thread()
    earlier = {
        n: signal.signal(n, on_signal) for n in (signal.SIGINT, signal.SIGTERM) if on_main_thread
    }
    try:
        yield asked
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
