"""Functions that run inside a worker, to compare our CPU kernels with torch's operations."""

import contextlib
from collections import Counter
from unittest import mock

from nemo_rl_moe.cpu import kernels


@contextlib.contextmanager
def _counting():
    calls, real = Counter(), kernels.call

    def call(kernel, *arguments):
        calls[kernel] += 1
        real(kernel, *arguments)

    with mock.patch.object(kernels, "call", call):
        yield calls


def generate(worker, requests, sampling):
    """The completions, each C kernel's calls, and what the network says that it computes with."""
    with _counting() as calls:
        return worker.generate(requests, sampling), calls, worker.network.kernels()


def generate_without_the_library(worker, requests, sampling):
    """As `generate`, on the network that a machine without a compiler would build."""
    from nemo_rl_moe.mcore.network import Network

    with mock.patch.object(kernels, "library", return_value="a test switched them off"):
        plain = Network(worker.network.spec, worker.device)
        with mock.patch.object(worker, "network", plain):
            return generate(worker, requests, sampling)


def start_counting(worker):
    worker.counting = contextlib.ExitStack()
    worker.kernel_calls = worker.counting.enter_context(_counting())


def stop_counting(worker):
    worker.counting.close()
    return worker.kernel_calls


def plain_modules(worker):
    """The names of the modules whose class has a subclass for the kernels, yet is not that."""
    from nemo_rl_moe.mcore.modules import Modules

    plain = list(vars(Modules()).values())
    return [name for name, module in worker.network.gpt.named_modules() if type(module) in plain]


def replaced_methods(worker):
    """Methods that an instance overrides while the engine runs."""
    with worker.network.generating():
        return [
            f"{name}.{attribute}"
            for name, module in worker.network.gpt.named_modules()
            for attribute in vars(module)
            if attribute in ("forward", "_forward_impl", "gating")
        ]
