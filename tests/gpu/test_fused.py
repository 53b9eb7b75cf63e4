"""The fused kernels on a device: their values, their check of themselves, and their use."""

import pytest
import torch

from nemo_rl_moe.config import kernel_switches
from nemo_rl_moe.gpu import fused
from nemo_rl_moe.moe import swiglu
from tests.gpu import probes
from tests.support import gpu_kernels, simulated_cuda
from tests.support.rig import cfg, train_group
from tests.unit.test_spans import check_against_dense

real_gpu = pytest.mark.skipif(simulated_cuda.is_active(), reason="needs a real GPU")


@pytest.fixture
def verdicts(monkeypatch):
    monkeypatch.setattr(fused, "verdicts", {})
    return fused.verdicts


@real_gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("sizes", ["ODD", "QWEN3"])
def test_each_kernel_gives_the_plain_result(cuda, dtype, sizes):
    found = gpu_kernels.errors(cuda, 67, dtype, getattr(gpu_kernels, sizes))
    assert {name: error for name, error in found.items() if not error <= 0.5} == {}


@real_gpu
def test_logits_past_the_range_of_a_32_bit_index(cuda):
    operations, rows, width = gpu_kernels.operations(), 14200, 151936
    logits = torch.randn(rows, width, dtype=torch.bfloat16, device=cuda)
    targets, per_row = torch.arange(rows, device=cuda), torch.rand(rows, 5, device=cuda)
    last, options = logits[-4:].clone(), (width, 1.0, None)
    found = operations["softmax_sums"].kernel(logits, targets, *options)[-4:]
    expected = operations["softmax_sums"].plain(last, targets[-4:], *options)
    operations["softmax_backward"].kernel(logits, targets, per_row, *options)
    operations["softmax_backward"].plain(last, targets[-4:], per_row[-4:], *options)
    assert fused.largest_error(found, expected) < 1
    assert fused.largest_error(logits[-4:], last) < 1


def broken(_gate_up, _weights):
    raise RuntimeError("no compiler\nand more")


def one_element_off(gate_up, weights):
    result = swiglu.weighted_swiglu.plain(gate_up, weights)
    result[-1, -1] += 0.5
    return result


@pytest.mark.parametrize(
    ("kernel", "fault"),
    [
        (broken, "could not run (RuntimeError: no compiler)"),
        (one_element_off, "differs from the plain result"),
        (lambda *given: swiglu.weighted_swiglu.plain(*given) * torch.nan, "differs from the plain"),
    ],
    ids=["raises", "one element", "NaN"],
)
def test_a_faulty_kernel_gives_way_with_one_warning(
    cuda, verdicts, monkeypatch, caplog, kernel, fault
):
    monkeypatch.setitem(vars(swiglu.weighted_swiglu), "kernel", kernel)
    for rows in (5, 9):
        gate_up = torch.randn(rows, 64, device=cuda).bfloat16()
        gate, up = gate_up.chunk(2, dim=1)
        assert torch.equal(swiglu.swiglu(gate_up, None), torch.nn.functional.silu(gate) * up)
    (warning,) = caplog.messages
    assert warning.startswith(f"The fused GPU kernel weighted_swiglu {fault}")
    assert fused.describe() == "our fused GPU kernels, except for weighted_swiglu"


@pytest.mark.parametrize("column", range(4))
def test_a_hundredth_of_a_nat_fails_the_softmaxs_check(cuda, verdicts, monkeypatch, column):
    operation = gpu_kernels.operations()["softmax_sums"]

    def slightly_off(*arguments):
        sums = operation.plain(*arguments)
        sums[:, column] += 0.01
        return sums

    monkeypatch.setitem(vars(operation), "kernel", slightly_off)
    logits = torch.zeros(1, 151936, dtype=torch.bfloat16, device=cuda)
    operation(logits, torch.zeros(1, dtype=torch.long, device=cuda), 151936, 1.0, None)
    assert list(verdicts.values()) == [False]


def test_faulty_attention_gives_way(cuda, verdicts, monkeypatch, caplog):
    """Here the gradient of a shared prompt's keys loses all but one of its terms."""
    monkeypatch.setattr(
        "nemo_rl_moe.mcore.varlen.sum_rows", lambda rows, copies, offsets: rows[copies[offsets]]
    )
    check_against_dense([[33, 1, 17]], cuda, None, torch.bfloat16, (64, 64))
    assert list(verdicts.values()) == [False]
    assert "kernel attention differs" in caplog.text


def test_the_switch_stops_every_kernel(cuda, verdicts, monkeypatch):
    monkeypatch.setenv(kernel_switches.FUSED, "0")
    monkeypatch.setitem(vars(swiglu.weighted_swiglu), "kernel", broken)
    swiglu.swiglu(torch.ones(1, 8, device=cuda), None)
    check_against_dense([[33, 1, 17]], cuda, None, torch.bfloat16, (64, 64))
    assert verdicts == {}


@pytest.mark.parametrize("recomputes", [False, True])
def test_a_step_uses_every_kernel_and_none_gives_way(rig, cuda, recomputes):
    options = cfg(activation_checkpointing=recomputes)
    policy = rig.policy("policy.precision=bfloat16", *options)
    policy.each(probes.take_verdicts)
    policy.train([train_group([1, 2, 3], [[4, 5], [6, 7, 8]], [1.0, -1.0])])
    (verdicts,) = policy.each(probes.take_verdicts)
    with_one_rank = {*gpu_kernels.operations(), "attention"} - {"transpose_runs"}
    assert verdicts == {(name, True) for name in with_one_rank}
