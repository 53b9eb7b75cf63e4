"""What each training algorithm does in a step. A module has the name of its recipe section."""

import importlib
from typing import Any

from nemo_rl_moe.trainer.loop import Algorithm, AlgorithmSetup


def start_algorithm(setup: AlgorithmSetup) -> Algorithm[Any]:
    """Build the `ALGORITHM` of the run's module."""
    return importlib.import_module(f".{setup.run.algorithm.section}", __name__).ALGORITHM(setup)
