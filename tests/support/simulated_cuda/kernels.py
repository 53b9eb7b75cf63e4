"""CUDA's fused kernels: what they accept, what they save for backward, and values in float32."""

import sys
import warnings
from itertools import pairwise
from types import ModuleType

import torch
from torch.backends import cuda as backends
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.support.simulated_cuda.device import model, on_host, ops

aten = torch.ops.aten
_library = torch.library.Library("aten", "IMPL")
_TOP_LEFT, _BOTTOM_RIGHT = 1, 2  # the memory-efficient kernel's masks


def install():
    torch._C._can_use_flash_attention = _flash_takes
    torch._C._can_use_mem_efficient_attention = _efficient_takes
    kernels = {
        "_scaled_dot_product_flash_attention": _flash,
        "_scaled_dot_product_flash_attention_backward": _flash_backward,
        "_flash_attention_forward": _flash_of_varied_lengths,
        "_flash_attention_backward": _flash_backward_of_varied_lengths,
        "_efficient_attention_forward": _efficient,
        "_efficient_attention_backward": _efficient_backward,
        "_fused_rms_norm": _rms_norm,
        "_fused_rms_norm_backward": _rms_norm_backward,
        "_grouped_mm": _grouped_mm,
        # Integers too.
        "histc": lambda values, *bins: torch.histc(values.double(), *bins).to(values.dtype),
        **dict.fromkeys(
            ("mm.dtype", "bmm.dtype"),
            lambda left, right, dtype: (left.float() @ right.float()).to(dtype),
        ),
    }
    with warnings.catch_warnings(action="ignore"):  # torch warns when a kernel is replaced
        for name, kernel in kernels.items():
            _library.impl(name, _launched(name, kernel), "CUDA")
        _library.impl("addmm.dtype_out", _addmm_into, "CUDA")
        _library.impl("scaled_dot_product_attention", _choose_attention, "AutogradCUDA")
    sys.modules["nemo_rl_moe.gpu.kernels"] = _TritonKernels("nemo_rl_moe.gpu.kernels")


class _TritonKernels(ModuleType):
    """Stands for our Triton kernels: each is one launch, with the plain code's values.

    tests/e2e/test_gpu_kernels.py runs their own source.
    """

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        if name == "add_grouped_product":
            return _launched(name, _add_grouped_product)
        launch = _launched(name, sys.modules["nemo_rl_moe.gpu.fused"].OPERATIONS[name].plain)

        def with_what_follows(*args):
            results = launch(*args)
            if name == "softmax_backward":  # it works in place
                ops.note("bytes", name, args[0].nbytes)
            if name == "norm_and_rotate_backward" and results[1] is not None:
                ops.note("kernel", "sum")  # of the programs' parts of the gains' gradient
            return results

        return with_what_follows


def _add_grouped_product(gradient, rows, total, ends):
    for own, (start, stop) in zip(total, pairwise([0, *ends.tolist()]), strict=True):
        own += gradient[start:stop].T.float() @ rows[start:stop].float()


def _addmm_into(total, left, right, dtype, *, out, **_):
    if not (total.dtype == out.dtype == dtype == torch.float32 and left.dtype == right.dtype):
        ops.violation("addmm does not take these types")
    _launched("addmm", lambda a, b, c, to: to.copy_(a + b.float() @ c.float()).numel())(
        total, left, right, out
    )
    return out


def _launched(name, kernel):
    def launch(*args, **kwargs):
        devices = {
            leaf.device for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)
        }
        if len(devices) > 1:
            ops.violation(f"mixed devices in {name}")
        ops.note("kernel", name)
        results = kernel(*on_host(args), **on_host(kwargs))
        moved = (each for each in tree_leaves((args, results)) if isinstance(each, torch.Tensor))
        ops.note("bytes", name, sum(each.nbytes for each in moved))
        return tree_map_only(
            torch.Tensor, lambda result: ops.on_device(result, args[0].device.index), results
        )

    return launch


def _is_fusable(params):
    tensors = params.query, params.key, params.value
    return all(x.is_cuda and x.dim() == 4 and x.stride(-1) == 1 for x in tensors)


def _flash_takes(params, _debug=False):
    query, key, value = params.query, params.key, params.value
    return (
        backends.flash_sdp_enabled()
        and _is_fusable(params)
        and params.attn_mask is None
        and query.dtype in (torch.bfloat16, torch.float16)
        and query.shape[3] == key.shape[3] == value.shape[3] <= 256
        and (params.enable_gqa or query.shape[1] == key.shape[1])
        and not (params.is_causal and query.shape[2] != key.shape[2])
    )


def _efficient_takes(params, _debug=False):
    query, key, value = params.query, params.key, params.value
    return (
        backends.mem_efficient_sdp_enabled()
        and _is_fusable(params)
        and query.shape[1] == key.shape[1]
        and not any(x.shape[3] * x.element_size() % 16 for x in (query, value))
    )


def _choose_attention(
    query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False
):
    params = backends.SDPAParams(query, key, value, attn_mask, dropout_p, is_causal, enable_gqa)
    if _flash_takes(params):
        return aten._scaled_dot_product_flash_attention(
            query, key, value, dropout_p, is_causal, scale=scale
        )[0]
    if _efficient_takes(params):
        by_token, mask = (x.transpose(1, 2) for x in (query, key, value)), _TOP_LEFT * is_causal
        bias = None
        if attn_mask is not None:  # torch turns it into a bias, which every head reads
            bias = torch.where(attn_mask, 0.0, -torch.inf).to(query.dtype)
            bias = bias.expand(*query.shape[:3], -1)
        output = aten._efficient_attention_forward(
            *by_token, bias, *[None] * 4, dropout_p, mask, True, scale=scale
        )[0]
        return output.transpose(1, 2)
    if not backends.math_sdp_enabled():
        raise RuntimeError("No available kernel. Aborting execution.")
    plain = aten._scaled_dot_product_attention_math
    return plain(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )[0]


def _widened(query, *others):
    """In float32, and with a head for each query head. [batch, head, token, width]."""
    return [
        x.float().repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (query, *others)
    ]


def _scores(query, key, mask, scale):
    scores = query @ key.mT * scale
    if isinstance(mask, torch.Tensor):
        return scores + mask
    if mask:
        queries, keys = scores.shape[2:]
        later = torch.ones(queries, keys, dtype=torch.bool).triu(
            1 + (keys - queries) * (mask == _BOTTOM_RIGHT)
        )
        scores.masked_fill_(later, -torch.inf)
    return scores


def _by_token(result, like):
    """The kernels write [batch, token, head, width]."""
    return result.to(like.dtype).transpose(1, 2).contiguous().transpose(1, 2)


def _attention(query, key, value, mask, scale):
    wide_query, wide_key, wide_value = _widened(query, key, value)
    scores = _scores(wide_query, wide_key, mask, scale or query.shape[3] ** -0.5)
    return _by_token(scores.softmax(3) @ wide_value, query), scores.logsumexp(3)


def _attention_backward(gradient, query, key, value, output, logsumexp, mask, scale):
    scale = scale or query.shape[3] ** -0.5
    wide_query, wide_key, wide_value, gradient, output = _widened(
        query, key, value, gradient, output
    )
    weights = (_scores(wide_query, wide_key, mask, scale) - logsumexp[..., None]).exp()
    of_scores = (
        weights * (gradient @ wide_value.mT - (gradient * output).sum(3, keepdim=True)) * scale
    )
    gradients = of_scores @ wide_key, of_scores.mT @ wide_query, weights.mT @ gradient
    return tuple(
        _by_token(each.unflatten(1, (x.shape[1], -1)).sum(2), x)
        for each, x in zip(gradients, (query, key, value), strict=True)
    )


def _unused():
    return torch.empty(0)


def _flash(query, key, value, _dropout=0.0, is_causal=False, _debug=False, scale=None):
    output, logsumexp = _attention(query, key, value, _BOTTOM_RIGHT * is_causal, scale)
    return (
        output,
        logsumexp,
        _unused(),
        _unused(),
        query.shape[2],
        key.shape[2],
        _unused(),
        _unused(),
        _unused(),
    )


def _flash_spans(query, key, value, query_starts, key_starts, most, is_causal, options):
    """Check the inputs, and yield each span's queries, keys and mask.

    Rows past the stated greatest number of queries belong to no span.
    """
    counts = options.get("seqused_k")
    counts = key_starts.diff() if counts is None else counts
    bounds, window = (query_starts, key_starts, counts), options.get("window_size_left")
    if not (
        query.dtype in (torch.bfloat16, torch.float16)
        and query.shape[2] == key.shape[2] == value.shape[2] in range(8, 257, 8)
        and all(x.stride(2) == 1 for x in (query, key, value))
        and all(x.dtype == torch.int32 and x.is_contiguous() for x in bounds)
        and len(query_starts) == len(key_starts) == len(counts) + 1
        and counts.max() <= most[1]
    ):
        ops.violation("flash attention does not take these inputs")
    for (start, stop), first, count in zip(
        pairwise(query_starts.tolist()), key_starts.tolist(), counts.tolist(), strict=False
    ):
        mask = _BOTTOM_RIGHT * is_causal
        if window is not None:
            distance = torch.arange(count - (stop - start), count)[:, None] - torch.arange(count)
            mask = torch.where((distance >= 0) & (distance <= window), 0.0, -torch.inf)
        yield slice(start, min(stop, start + most[0])), slice(first, first + count), mask


def _by_head(*tensors):
    return [x.transpose(0, 1)[None] for x in tensors]


def _flash_of_varied_lengths(query, key, value, *more, scale, **options):
    """[token, head, width]; the log-sum-exp is [head, token]. Rows of no span stay unwritten."""
    output = torch.full(query.shape, torch.nan, dtype=query.dtype)
    logsumexp = torch.full((query.shape[1], len(query)), torch.nan)
    for rows, keys, mask in _flash_spans(query, key, value, *more[:2], more[2:4], more[5], options):
        found, sums = _attention(*_by_head(query[rows], key[keys], value[keys]), mask, scale)
        output[rows], logsumexp[:, rows] = found[0].transpose(0, 1), sums[0]
    return output, logsumexp, _unused(), _unused(), _unused()


def _flash_backward_of_varied_lengths(
    gradient, query, key, value, output, logsumexp, *more, scale, **options
):
    results = [torch.full(x.shape, torch.nan, dtype=x.dtype) for x in (query, key, value)]
    for rows, keys, mask in _flash_spans(query, key, value, *more[:2], more[2:4], more[5], options):
        inputs = _by_head(gradient[rows], query[rows], key[keys], value[keys], output[rows])
        found = _attention_backward(*inputs, logsumexp[None, :, rows], mask, scale)
        for result, own, each in zip(results, (rows, keys, keys), found, strict=True):
            result[own] = each[0].transpose(0, 1)
    return tuple(results)


def _flash_backward(gradient, query, key, value, output, logsumexp, *more, scale=None):
    is_causal = more[5]
    return _attention_backward(
        gradient, query, key, value, output, logsumexp, _BOTTOM_RIGHT * is_causal, scale
    )


def _efficient(query, key, value, *more, scale=None, **_):
    bias = more[0]
    output, logsumexp = _attention(
        *(x.transpose(1, 2) for x in (query, key, value)), more[6] if bias is None else bias, scale
    )
    return output.transpose(1, 2), logsumexp, _unused(), _unused(), query.shape[1], key.shape[1]


def _efficient_backward(gradient, query, key, value, bias, output, *more, scale=None, **_):
    by_head, logsumexp, mask = (
        (x.transpose(1, 2) for x in (gradient, query, key, value, output)),
        more[4],
        more[8] if bias is None else bias,
    )
    return *(
        x.transpose(1, 2) for x in _attention_backward(*by_head, logsumexp, mask, scale)
    ), _unused()


def _rms_norm(hidden, _shape, weight, eps):
    scale = (hidden.float().square().mean(-1, keepdim=True) + eps).rsqrt()
    return (hidden * scale * (1 if weight is None else weight)).to(hidden.dtype).contiguous(), scale


def _rms_norm_backward(gradient, hidden, _shape, scale, weight, _wanted):
    normed, weighted = hidden * scale, gradient.float() * (1 if weight is None else weight)
    of_hidden = scale * (weighted - normed * (weighted * normed).mean(-1, keepdim=True))
    of_weight = (gradient * normed).flatten(0, -2).sum(0)
    return of_hidden.to(hidden.dtype), None if weight is None else of_weight.to(weight.dtype)


def _grouped_mm(left, right, offs=None, *_):
    for matrix in (left, right):
        inner, outer = sorted(matrix.stride()[-2:])
        if inner != 1 or outer * matrix.element_size() % 16 or matrix.data_ptr() % 16:
            ops.violation(
                f"_grouped_mm needs 16-byte alignment, and got the strides {matrix.stride()}"
            )
    if left.dtype != torch.bfloat16 or model.capability[0] not in (9, 10):
        ops.wait_for_device("_grouped_mm")  # it falls back on a loop
    groups = [slice(*ends) for ends in pairwise([0, *offs.tolist()])]
    if right.dim() == 3:
        result = torch.full((len(left), right.shape[2]), torch.nan, dtype=left.dtype)
        for rows, weight in zip(groups, right, strict=True):
            result[rows] = left[rows].float() @ weight.float()
        return result
    is_ragged_side_contiguous = left.stride(0) != 1 or right.stride(1) != 1
    if is_ragged_side_contiguous and any(rows.stop * left.element_size() % 16 for rows in groups):
        ops.violation(
            "_grouped_mm needs 16-byte alignment of every group, "
            "as its ragged side is the contiguous one"
        )
    result = torch.empty(len(groups), len(left), right.shape[1], dtype=left.dtype)
    for rows, each in zip(groups, result, strict=True):
        unwritten = rows.start == rows.stop and model.capability[0] >= 10  # as reported of B200s
        each[:] = torch.nan if unwritten else left[:, rows].float() @ right[rows].float()
    return result
