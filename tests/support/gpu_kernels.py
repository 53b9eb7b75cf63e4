"""Arguments for each fused GPU operation, and Triton's two ways to try a kernel without a GPU.

`interpret` and `build_only` change Triton for the whole process, so give each its own.
"""

import copy
import importlib
import os
import re
import subprocess
import sys
import tempfile
from functools import partial
from types import SimpleNamespace

import torch

from nemo_rl_moe.gpu import fused


def operations():
    for module in ("mcore.linear", "moe.grouped", "moe.swiglu", "policy.softmax"):
        importlib.import_module(f"nemo_rl_moe.{module}")
    return fused.OPERATIONS


def _heads(draw, tokens, dtype, groups, slots, width, rotary, has_norm, offset=0.0):
    """The arguments of the forward and of the backward operation."""
    heads = draw.normal((tokens, groups, slots, width), dtype)
    if groups == 1:  # as Megatron's embedding gives them, with a stride that follows the length
        heads = heads.view(1, tokens, 1, width).transpose(0, 1)
    elif slots == 1:  # a part of each head
        heads = draw.normal((tokens, groups, 1, 3 * width), dtype)[..., width : 2 * width]
    gains = [draw.normal((width,), dtype) if has_norm and slots > n else None for n in (0, 1)]
    cos = sin = None
    if rotary:
        angles = draw.normal((tokens, 1, 1, rotary // 2), torch.float32) * 3
        cos, sin = angles.cos().to(dtype), torch.cat([-angles.sin(), angles.sin()], 2).to(dtype)
    per_group = (1,) if slots == 1 else (slots - 2, 1, 1)
    incoming = [draw.normal((tokens, groups * n, width), dtype) for n in per_group]
    rest = *gains, cos, sin, 1e-6, offset
    return (heads, *rest), (*[*incoming, None, None][:3], heads if has_norm else None, *rest)


def cases(draw, tokens, dtype, hidden, head, expert, experts, vocabulary):
    """Yield each case's operation, description and arguments, for a model of these sizes.

    An operation's first case is the one that Qwen3's MoE models run.
    """
    rows, normal = 8 * tokens, draw.normal
    for title, options in {
        "norms and RoPE": (4, 10, head, head, True),
        "partial RoPE": (2, 3, head, head // 2, False),
        "RoPE of some heads": (3, 1, head // 2, head // 2, False),
        "zero-centred norm": (1, 1, hidden, 0, True, 1.0),
    }.items():
        forward, backward = _heads(draw, tokens, dtype, *options)
        yield "norm_and_rotate", title, forward
        yield "norm_and_rotate_backward", title, backward
    gate_up = normal((rows, 2 * expert), dtype)
    for title, weights in (("experts", normal((rows, 1), torch.float64)), ("dense", None)):
        yield "weighted_swiglu", title, (gate_up, weights)
        yield "weighted_swiglu_backward", title, (normal((rows, expert), dtype), gate_up, weights)
    keys, routed = draw.integers(experts, tokens, 8), normal((rows, hidden), dtype)
    yield "sort_keys", "experts", (keys, experts)
    counts = keys.flatten().bincount(minlength=experts)
    yield "transpose_runs", "EP 8", (counts.view(8, -1), rows)
    order = keys.flatten().argsort(stable=True)
    yield "sum_rows", "top 8", (routed, order.view(tokens, 8), None)
    offsets = draw.integers(rows, tokens).sort().values
    yield "sum_rows", "uneven", (routed, order, offsets - offsets[0])
    targets = draw.integers(vocabulary + 6, tokens) - 3
    for title, real, cap in (("plain", vocabulary, None), ("capped", vocabulary - 3, 5.0)):
        logits, per_row = (
            normal((tokens, vocabulary), dtype) * 3,
            normal((tokens, 5), torch.float32),
        )
        per_row[:, 0] += 12
        yield "softmax_sums", title, (logits, targets, real, 0.9, cap)
        yield "softmax_backward", title, (logits, targets, per_row, real, 0.9, cap)
    if dtype == torch.float32:
        return
    ends = counts.view(-1, 8).sum(1).cumsum(0, dtype=torch.int32)
    for total in (torch.float32, dtype):
        buffer = normal((len(ends), 2 * expert, hidden), total)
        yield "add_grouped_product", f"into {total}", (gate_up, routed, buffer, ends)
        yield "add_product", f"into {total}", (gate_up[:tokens], routed[:tokens], buffer[0])


def attention_cases(draw, tokens):
    """Yield a description, and attention with its gradients in one call and in a call a span."""
    from nemo_rl_moe.mcore.spans import AttentionOptions, Span, SpanAttention

    heads = [draw.normal((tokens, n, 128), torch.bfloat16).requires_grad_() for n in (32, 4, 4)]

    def run(attend):
        output = attend(*heads, AttentionOptions(0.1))
        torch.autograd.grad(output, heads, output)

    prompt = range(tokens // 4)
    for count in (3, min(32, tokens // 4)):
        size = (tokens - len(prompt)) // count
        runs = [range(first, first + size) for first in range(len(prompt), tokens, size)]
        spans = [Span(prompt, (prompt,)), *(Span(rows, (prompt, rows)) for rows in runs)]
        attention = SpanAttention(spans, draw.device)
        title = f"{count} completions of one prompt, with the backward pass"
        yield title, partial(run, attention), partial(run, attention.in_blocks)


QWEN3 = {"hidden": 2048, "head": 128, "expert": 768, "experts": 128, "vocabulary": 151936}
DEEPSEEK = {"hidden": 7168, "head": 256, "expert": 2048, "experts": 256, "vocabulary": 129280}
ODD = {"hidden": 1096, "head": 20, "expert": 140, "experts": 24, "vocabulary": 8300}


def errors(device, tokens, dtype, sizes):
    """Each kernel's `largest_error` on these cases and on its own sample."""
    found = {}
    for name, title, arguments in cases(fused.Draw(device), tokens, dtype, **sizes):
        if name == "add_product" and device.type == "cpu":  # it is a call of cuBLAS
            continue
        operation = operations()[name]
        ours, theirs = (copy.deepcopy(arguments) for _ in range(2))  # with their strides
        both = (operation.kernel(*ours), ours), (operation.plain(*theirs), theirs)
        error = fused.largest_error(*both, operation.limit)
        found[f"{name}, {title}"] = max(error, operation.error_on_a_sample(*arguments))
    return found


def interpret(folder):
    """Compute each kernel's source with NumPy. That shows values, and nothing of speed or races."""
    operations()  # Megatron must not find Triton
    sys.path.append(folder)
    os.environ["TRITON_INTERPRET"] = "1"


def build_only(folder):
    operations()
    sys.path.append(folder)


def builds(capability, dtype, sizes, lengths):
    """Compile every kernel as its launcher would, for a GPU that need not exist, and launch none.

    Returns each binary's kernel, the length that first needed it, and the bytes that it spills.
    """
    import triton
    from triton.backends.compiler import GPUTarget

    target, found = GPUTarget("cuda", capability, 32), {}
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: capability,
            get_current_stream=lambda _device: 0,
            get_current_target=lambda: target,
        )
    )

    def compile_instead(kernel, grid):
        def launch(*arguments, **options):
            built = kernel.run(*arguments, grid=grid, warmup=True, **options)
            if built.hash not in found:
                found[built.hash] = built.name, tokens, _spilled(built.asm["cubin"])

        return launch

    triton.JITFunction.__getitem__ = compile_instead
    draw = fused.Draw(torch.device("cpu"))
    draw.normal = lambda shape, dtype: torch.empty(shape, dtype=dtype)
    for tokens in lengths:
        for name, _, arguments in cases(draw, tokens, dtype, **sizes):
            if name != "add_product":
                operations()[name].kernel(*arguments)
    return list(found.values())


def _spilled(binary):
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.check_output(command, text=True)
    return sum(int(re.search(rf"{kind}:(\d+)", usage)[1]) for kind in ("STACK", "LOCAL"))
