"""Our Triton kernels without a GPU: their values in the interpreter, and their binaries."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from tests.e2e.test_fused_kernels import PACKAGES
from tests.support import gpu_kernels


def process_after(preparation):
    if not PACKAGES.is_dir():
        pytest.skip("`make test-e2e` installs Triton and the two packages")
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, preparation, (str(PACKAGES),)) as process:
        yield process


@pytest.fixture(scope="module")
def interpreter():
    yield from process_after(gpu_kernels.interpret)


@pytest.fixture(scope="module")
def compiler():
    yield from process_after(gpu_kernels.build_only)


# The interpreter has no bfloat16 arithmetic, so float16 stands for it.
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_each_kernel_gives_the_plain_result(interpreter, dtype):
    arguments = torch.device("cpu"), 11, dtype, gpu_kernels.ODD
    found = interpreter.submit(gpu_kernels.errors, *arguments).result()
    # A tenth of the self-check's limit is 1e-5 in float32, and three steps of float16.
    assert {name: error for name, error in found.items() if not error <= 0.1} == {}
    untried = set(gpu_kernels.operations()) - {name.partition(",")[0] for name in found}
    assert untried <= {"add_product", *["add_grouped_product"] * (dtype == torch.float32)}


@pytest.mark.rotating(core=["Qwen3-Hopper", "Qwen3-Blackwell"])
@pytest.mark.parametrize("capability", [90, 100], ids=["Hopper", "Blackwell"])
@pytest.mark.parametrize(
    "sizes", [gpu_kernels.QWEN3, gpu_kernels.DEEPSEEK], ids=["Qwen3", "DeepSeek"]
)
def test_no_kernel_spills_or_is_compiled_again_for_a_new_length(compiler, capability, sizes):
    lengths = 37, 1, 64
    built = compiler.submit(gpu_kernels.builds, capability, torch.bfloat16, sizes, lengths).result()
    assert len({name for name, _, _ in built}) == len(gpu_kernels.operations()) - 1
    assert [each for each in built if each[1:] != (lengths[0], 0)] == []
