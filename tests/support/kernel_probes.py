"""Functions that run inside a worker, to compare our CPU kernels with torch's operations."""

import contextlib
from collections import Counter
from unittest import mock

from torch.utils._python_dispatch import TorchDispatchMode

from nemo_rl_moe.cpu import kernels, products
from tests.support import probes


@contextlib.contextmanager
def counting():
    calls, real = Counter(), kernels.call

    def call(kernel, *arguments):
        calls[kernel] += 1
        real(kernel, *arguments)

    with mock.patch.object(kernels, "call", call):
        yield calls


def generate(worker, requests, sampling):
    """The completions, each C kernel's calls, and what the network says that it computes with."""
    with counting() as calls:
        return probes.generate(worker, requests, sampling), calls, worker.model.kernels()


def generate_without_the_library(worker, requests, sampling):
    """As `generate`, on the network that a machine without a compiler would build."""
    from nemo_rl_moe.mcore.model import PolicyModel

    with mock.patch.object(kernels, "library", return_value="a test switched them off"):
        plain = PolicyModel(worker.model.spec, worker.device)
        with mock.patch.object(worker, "model", plain):
            return generate(worker, requests, sampling)


def start_counting(worker):
    worker.counting = contextlib.ExitStack()
    worker.kernel_calls = worker.counting.enter_context(counting())


def start_giving_torch_tiny_products(worker):
    """Choose as on a CPU with AMX, with limits so low that a tiny model has both kinds."""
    worker.choosing = contextlib.ExitStack()
    as_on_amx = {"torch_takes_large_products": lambda _: True, "FEW_ROWS": 2, "LEAST_WORK": 0}
    worker.choosing.enter_context(mock.patch.multiple(products, **as_on_amx))


def stop_giving_torch_tiny_products(worker):
    worker.choosing.close()


def stop_counting(worker):
    worker.counting.close()
    return worker.kernel_calls


class _Products(TorchDispatchMode):
    """Collects the types in which torch multiplies matrices, attention included.

    A product with a vector, as in Megatron's gate for shared experts, costs too little to count.
    """

    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, operation, _types, arguments=(), options=None):
        name = operation.overloadpacket.__name__
        by_vector = name in ("mm", "linear") and any(1 in each.shape for each in arguments[:2])
        is_product = name.endswith("mm") or name in ("linear", "matmul") or "attention" in name
        if is_product and not by_vector:
            self.dtypes.add(arguments[0].dtype)
        return operation(*arguments, **(options or {}))


def start_without_bfloat16_instructions(worker):
    worker.watching = contextlib.ExitStack()
    only_avx2 = mock.patch.object(kernels, "usable_instructions", return_value=["avx2"])
    worker.watching.enter_context(only_avx2)
    worker.products = worker.watching.enter_context(_Products())


def stop_without_bfloat16_instructions(worker):
    """Returns the types of torch's products since the start."""
    worker.watching.close()
    return worker.products.dtypes


def plain_modules(worker):
    """The names of the modules whose class has a subclass for the kernels, yet is not that."""
    from nemo_rl_moe.mcore.modules import _ON_CPU_KERNELS, Modules

    plain = {*vars(Modules()).values()} - {*vars(_ON_CPU_KERNELS).values()}
    return [name for name, module in worker.model.gpt.named_modules() if type(module) in plain]


def replaced_methods(worker):
    """Methods that an instance overrides while the engine runs."""
    with worker.model.generating():
        return [
            f"{name}.{attribute}"
            for name, module in worker.model.gpt.named_modules()
            for attribute in vars(module)
            if attribute in ("forward", "_forward_impl", "gating")
        ]
