"""What each training algorithm does in a step. Its `AlgorithmConfig` names its module."""

import importlib
from typing import Any

from nemo_rl_moe.trainer.loop import Algorithm, AlgorithmSetup


def start_algorithm(setup: AlgorithmSetup) -> Algorithm[Any]:
    """Build the `ALGORITHM` of the run's module."""
    return importlib.import_module(f".{setup.run.algorithm.module}", __name__).ALGORITHM(setup)
