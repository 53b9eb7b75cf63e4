"""The choice between our CPU kernels and torch's, on pretended CPUs, and both against float64."""

import os
import random
from unittest import mock

import pytest
import torch

from nemo_rl_moe.cluster.in_process import driver_environment
from nemo_rl_moe.config import kernel_switches
from nemo_rl_moe.config.keys import with_defaults
from nemo_rl_moe.cpu import kernels, onednn, ops, products
from nemo_rl_moe.errors import InputError
from nemo_rl_moe.moe.grouped import grouped_product
from tests.support.kernel_probes import counting
from tests.support.rig import findings

pytestmark = pytest.mark.skipif(not kernels.exist(), reason=str(kernels.library()))

BF16 = torch.bfloat16
PRODUCTS = {"forward", "input_gradient", "add_weight_gradient"}
# Torch's vector instructions, whether the CPU has AVX-512 BF16, and the kernel that oneDNN logs.
CPUS = {
    "AMX": ("AVX512", True, "brg_matmul:avx10_1_512_amx"),
    "AMX, older oneDNN": ("AVX512", True, "brg:avx512_core_amx_bf16"),
    "AMX that Linux refuses": ("AVX512", True, "brg_matmul:avx512_core_bf16"),
    "AMX, oneDNN limited to AVX-512": ("AVX512", True, "gemm:jit:bf16"),
    "AMX, oneDNN limited to AVX2": ("AVX512", True, None),
    "AVX-512 BF16": ("AVX512", True, "brg_matmul:avx512_core_bf16"),
    "AVX-512": ("AVX512", False, "gemm:jit:bf16"),
    "AVX2": ("AVX2", False, None),
}


@pytest.fixture
def pretend(monkeypatch):
    """Report another CPU. The libraries are loaded first, so they are built for the real one."""
    assert kernels.exist(torch.float32) and kernels.exist(BF16)
    for name in (kernel_switches.NATIVE, kernel_switches.PRODUCTS):
        monkeypatch.delenv(name, raising=False)

    def pretend(cpu):
        vectors, has_bfloat16, kernel = CPUS[cpu]
        # The header names what the CPU has, which need not be what the product used.
        log = "onednn_verbose,v1,info,cpu,isa:Intel AVX10.1 and Intel AMX (amx)\n"
        if kernel:
            log += f"onednn_verbose,v1,primitive,exec,cpu,matmul,{kernel},undef,src:bf16\n"
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: vectors)
        monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bfloat16)
        monkeypatch.setattr(onednn, "_log_of_a_product", lambda: log)

    return pretend


@pytest.fixture
def torch_takes_small_widths(monkeypatch):
    monkeypatch.setenv(kernel_switches.PRODUCTS, "torch")
    monkeypatch.setattr(products, "LEAST_WORK", 0)


def ends_of(counts):
    return torch.tensor(counts).cumsum(0, dtype=torch.int32)


def our_kernels_in_a_pass(counts, width=512, dtype=BF16):
    rows = torch.zeros(sum(counts), width, dtype=dtype, requires_grad=True)
    weight = torch.zeros(len(counts), width, width, dtype=dtype, requires_grad=True)
    with counting() as calls:
        grouped_product(rows, weight, ends_of(counts)).sum().backward()
    return set(calls)


@pytest.mark.parametrize(
    ("cpu", "by_torch", "widened"),
    [
        ("AMX", True, False),
        ("AMX, older oneDNN", True, False),
        ("AMX that Linux refuses", False, False),
        ("AMX, oneDNN limited to AVX-512", False, True),
        ("AMX, oneDNN limited to AVX2", False, True),
        ("AVX-512 BF16", False, False),
        ("AVX-512", False, True),
        ("AVX2", False, True),
    ],
)
def test_torch_takes_large_bfloat16_products_only_where_it_uses_amx(
    pretend, cpu, by_torch, widened
):
    pretend(cpu)
    assert our_kernels_in_a_pass([17]) == (set() if by_torch else PRODUCTS)
    assert our_kernels_in_a_pass([17], dtype=torch.float32) == PRODUCTS
    assert kernels.needs_widening(torch.zeros(1, dtype=BF16)) == widened
    assert ("on AMX" in products.name(BF16)) == by_torch


def test_few_rows_and_small_products_stay_ours_on_amx(pretend):
    pretend("AMX")
    assert our_kernels_in_a_pass([16, 0, 16]) == PRODUCTS
    assert our_kernels_in_a_pass([200], width=64) == PRODUCTS
    weight = torch.zeros(512, 512, dtype=BF16)
    for count, expected in ((16, {"linear"}), (17, set())):
        with counting() as calls:
            ops.linear(torch.zeros(count, 1, 512, dtype=BF16), weight)
        assert set(calls) == expected


@pytest.mark.parametrize(
    ("cpu", "name", "value", "by_torch"),
    [
        ("AMX", kernel_switches.PRODUCTS, "ours", False),
        ("AMX", kernel_switches.PRODUCTS, "auto", True),
        ("AMX", kernel_switches.NATIVE, "avx512", False),
        ("AVX2", kernel_switches.PRODUCTS, "torch", True),
    ],
)
def test_a_variable_pins_the_choice(pretend, monkeypatch, cpu, name, value, by_torch):
    pretend(cpu)
    monkeypatch.setenv(name, value)
    assert our_kernels_in_a_pass([17]) == (set() if by_torch else PRODUCTS)


def test_switching_onednn_off_brings_our_kernels_back(pretend, monkeypatch):
    pretend("AMX")
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert our_kernels_in_a_pass([17]) == PRODUCTS
    assert kernels.needs_widening(torch.zeros(1, dtype=BF16))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(
    "name", [kernel_switches.NATIVE, kernel_switches.PRODUCTS, kernel_switches.FUSED]
)
def test_a_misspelt_pin_is_refused_before_a_run_starts(monkeypatch, name, device):
    key = f"policy.megatron_cfg.env_vars.{name}"
    (found,) = findings("quickstart", f"cluster.device={device}", f"{key}=false")
    assert key in found.message
    assert not findings("quickstart", f"{key}={'ours' if name == kernel_switches.PRODUCTS else 0}")
    cluster = {"cluster": {"device": device}}
    stated = with_defaults(cluster | {"policy": {"megatron_cfg": {"env_vars": {name: "amx"}}}})
    with pytest.raises(InputError, match=f"{name} is 'amx'"), driver_environment(stated):
        pass
    monkeypatch.setenv(name, "off")
    with pytest.raises(InputError, match="'off'"), driver_environment(with_defaults(cluster)):
        pass


@pytest.mark.parametrize(
    "cpus",
    [("AMX", "AMX"), ("AMX", "AMX that Linux refuses"), ("AMX", "AVX2", "AVX-512")],
)
def test_nodes_with_different_cpus_come_to_the_best_common_choice(pretend, monkeypatch, cpus):
    def choices():
        return [pretend(cpu) or products.choice() for cpu in cpus]

    alone = choices()
    for name, value in kernel_switches.common_pins(alone).items():
        monkeypatch.setenv(name, value)
    assert set(choices()) == {alone[1]}


def test_the_real_onednn_names_its_kernel_and_prints_nothing(capfd):
    real = torch.mm

    def product_beside_a_printing_thread(*operands):
        os.write(1, b"a line of the user's\n")
        return real(*operands)

    onednn._log_of_a_product.cache_clear()
    with mock.patch.object(torch, "mm", product_beside_a_printing_thread):
        name = onednn.kernel_name()
    square = torch.zeros(64, 64, dtype=BF16)
    square @ square
    assert capfd.readouterr().out == "a line of the user's\n"
    assert bool(name) == torch.ops.mkldnn._is_mkldnn_bf16_supported()
    is_limited = "ONEDNN_MAX_CPU_ISA" in os.environ
    if not is_limited and torch.cpu._is_avx512_bf16_supported():
        assert not onednn.emulates_bfloat16()
    if not (is_limited or torch.cpu._init_amx()):
        assert not onednn.uses_amx()


@pytest.mark.usefixtures("torch_takes_small_widths")
@pytest.mark.parametrize("most_copied", [0, 1 << 22], ids=["own shapes", "padded"])
@pytest.mark.parametrize(
    ("dtype", "total_dtype"), [(BF16, BF16), (BF16, torch.float32), (torch.float32,) * 2]
)
def test_a_mixture_of_both_kernels_sums_in_float32_and_rounds_once(dtype, total_dtype, most_copied):
    """Whole numbers sum exactly in any order, so each result must be equal bit for bit."""
    draw = random.Random(0)
    torch.manual_seed(0)
    largest = 9 if dtype == BF16 else 300  # which bfloat16 could not hold
    for _ in range(20):
        counts = draw.choices([0, 1, 16, 17, 32, 49, 131], k=draw.randint(1, 5))
        width_in, width_out = draw.choices([1, 7, 32, 65, 130], k=2)
        shapes = (sum(counts), width_in), (len(counts), width_out, width_in)
        rows, weight = (torch.randint(-largest, largest, shape).to(dtype) for shape in shapes)
        gradient = torch.randint(-9, 10, (sum(counts), width_out)).to(dtype)
        earlier = torch.randint(-9, 10, weight.shape).to(total_dtype)
        weight.main_grad = earlier.clone()
        with mock.patch.multiple(products.torch_products, _MOST_COPIED=most_copied, _BLOCK=48):
            inputs = rows.requires_grad_(), weight.requires_grad_()
            output = grouped_product(*inputs, ends_of(counts))
            (of_rows,) = torch.autograd.grad(output, inputs[0], gradient)

        exact = [x.detach().double().requires_grad_() for x in inputs]
        looped = torch.cat([x @ w.T for x, w in zip(exact[0].split(counts), exact[1], strict=True)])
        looped.backward(gradient.double())
        assert torch.equal(output, looped.to(dtype))
        assert torch.equal(of_rows, exact[0].grad.to(dtype))
        assert torch.equal(weight.main_grad, (earlier + exact[1].grad).to(total_dtype))
    assert torch.backends.mkldnn.matmul.fp32_precision == "none"


@pytest.mark.usefixtures("torch_takes_small_widths")
def test_an_expert_is_untouched_by_its_neighbours_values_and_by_unused_rows():
    rows, weight = torch.ones(90, 8, dtype=BF16), torch.ones(3, 8, 8, dtype=BF16)
    rows[20:40] = rows[60:] = weight[1] = torch.nan
    ends, total = ends_of([20, 20, 20]), torch.zeros_like(weight)
    products.add_weight_gradient(rows, rows, total, ends)
    assert (total[::2] == 20).all()
    for multiply in (products.forward, products.input_gradient):
        assert (multiply(rows, weight, ends)[:60].view(3, 20, 8)[::2] == 8).all()


@pytest.mark.usefixtures("torch_takes_small_widths")
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (BF16, 6e-3)])
def test_generations_linear_layers_are_right_by_torch(dtype, tolerance):
    torch.manual_seed(0)
    inputs = [torch.randn(shape).to(dtype) for shape in ((21, 1, 40), (9, 40), (3, 40), (9, 3))]
    x, w, a, b = (each.double() for each in inputs)
    with counting() as calls:
        found, expected = ops.adapted_linear(*inputs, 0.5), x @ (w + 0.5 * b @ a).T
    assert not calls
    assert (found - expected).norm() < tolerance * expected.norm()
    logits = ops.linear(*inputs[:2], in_float32=True)
    assert (logits - x @ w.T).norm() < 1e-6 * (x @ w.T).norm()


@pytest.mark.usefixtures("torch_takes_small_widths")
def test_torch_sees_few_shapes_as_onednn_keeps_code_for_each():
    weight, counts = torch.zeros(1, 4, 4), range(17, 1025)
    with mock.patch.object(torch, "mm", wraps=torch.mm) as product:
        for count in counts:
            products.forward(torch.zeros(count, 4), weight, ends_of([count]))
    sizes = [len(call.args[0]) for call in product.call_args_list]
    assert len(set(sizes)) < 40
    assert all(size - count < max(16, count / 8) for count, size in zip(counts, sizes, strict=True))
