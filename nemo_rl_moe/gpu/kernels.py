"""The Triton kernels, each after the function that launches it.

The plain function of the same name, which `fused` decorates, says what each computes. All compute
in float32, round once, and use no atomics. Widths are constants of a kernel, and row counts are
not specialised, so a new length compiles nothing. Tiles are fixed and never tuned by timing, so a
row's result does not depend on the rank or on the other rows.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE = 2048  # the elements that one program holds at a time
_LOWEST = tl.constexpr(-1e30)  # stands for minus infinity, whose product with 0 would be NaN


def _power_of_2(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _tiles(size: int, tile: int) -> int:
    return -(-size // tile)


def _row_tile(width: int) -> tuple[int, int]:
    """The rows and columns of a tile, for a kernel that takes a row in several pieces."""
    columns = min(max(width & -width, 128), _power_of_2(width), 1024)
    return _TILE // columns, columns


@triton.jit
def _load(pointers, mask):
    return tl.load(pointers, mask, other=0.0).to(tl.float32)


# SwiGLU


def weighted_swiglu(gate_up: Tensor, weights: Tensor | None) -> Tensor:
    count, width = gate_up.shape[0], gate_up.shape[1] // 2
    result, (rows, columns) = gate_up.new_empty(count, width), _row_tile(width)
    _swiglu[(_tiles(count, rows),)](
        gate_up.contiguous(), _dense(weights), result, count, width, rows, columns
    )
    return result


def _dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


@triton.jit(do_not_specialize=["count"])
def _swiglu(
    gate_up, weights, result, count, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    weight = 1.0
    if weights is not None:
        weight = _load(weights + row, row < count)
    for first in range(0, WIDTH, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        inside = (row < count) & (column < WIDTH)
        gate = _load(gate_up + row * 2 * WIDTH + column, inside)
        up = _load(gate_up + row * 2 * WIDTH + WIDTH + column, inside)
        tl.store(result + row * WIDTH + column, gate * tl.sigmoid(gate) * up * weight, inside)


def weighted_swiglu_backward(
    gradient: Tensor, gate_up: Tensor, weights: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    (count, width), (rows, columns) = gradient.shape, _row_tile(gradient.shape[1])
    of_gate_up = gate_up.new_empty(gate_up.shape)
    of_weights = None if weights is None else weights.new_empty(weights.shape)
    inputs = gradient.contiguous(), gate_up.contiguous(), _dense(weights)
    _swiglu_backward[(_tiles(count, rows),)](
        *inputs, of_gate_up, of_weights, count, width, rows, columns, num_warps=8
    )
    return of_gate_up, of_weights


@triton.jit(do_not_specialize=["count"])
def _swiglu_backward(
    gradient,
    gate_up,
    weights,
    of_gate_up,
    of_weights,
    count,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    weight = 1.0
    if weights is not None:
        weight = _load(weights + row, row < count)
    of_weight = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, WIDTH, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        inside, at = (row < count) & (column < WIDTH), row * 2 * WIDTH + column
        gate, up = _load(gate_up + at, inside), _load(gate_up + at + WIDTH, inside)
        incoming = _load(gradient + row * WIDTH + column, inside)
        opening = tl.sigmoid(gate)
        slope = opening * (1 + gate * (1 - opening))
        tl.store(of_gate_up + at, incoming * weight * up * slope, inside)
        tl.store(of_gate_up + at + WIDTH, incoming * weight * gate * opening, inside)
        of_weight += incoming * gate * opening * up
    if weights is not None:
        tl.store(of_weights + row, tl.sum(of_weight, 1, keep_dims=True), row < count)


# Permutations


def sum_rows(rows: Tensor, indices: Tensor, offsets: Tensor | None) -> Tensor:
    count, width = (indices if offsets is None else offsets).shape[0], rows.shape[1]
    result, columns = rows.new_empty(count, width), min(_power_of_2(width), 1024)
    inputs = rows.contiguous(), indices.contiguous(), _dense(offsets)
    terms = indices.shape[1] if offsets is None else 0
    _sum_rows[count, _tiles(width, columns)](
        *inputs, result, indices.numel(), terms, width, columns
    )
    return result


@triton.jit(
    do_not_specialize=["index_count"], do_not_specialize_on_alignment=["indices", "offsets"]
)
def _sum_rows(
    rows,
    indices,
    offsets,
    result,
    index_count,
    TERMS: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    own = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((COLUMNS,), tl.float32)
    if offsets is None:
        for term in tl.static_range(TERMS):
            row = tl.load(indices + own * TERMS + term)
            total += _load(rows + row * WIDTH + column, column < WIDTH)
    else:
        stop = tl.load(offsets + own + 1, own + 1 < tl.num_programs(0), other=index_count)
        for at in range(tl.load(offsets + own), stop):
            total += _load(rows + tl.load(indices + at) * WIDTH + column, column < WIDTH)
    tl.store(result + own * WIDTH + column, total, column < WIDTH)


def sort_keys(keys: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    order, inverse, sources = (keys.new_empty(keys.numel()) for _ in range(3))
    results = order, inverse, keys.new_empty(size), sources
    _sort_keys[(size,)](
        keys.contiguous(), *results, keys.numel(), keys.shape[1], 4096, num_warps=16
    )
    return results


@triton.jit(do_not_specialize=["count"])
def _sort_keys(
    keys, order, inverse, counts, sources, count, PER_ROW: tl.constexpr, BLOCK: tl.constexpr
):
    """A counting sort. Each program reads all the keys, and places those of one value."""
    own = tl.program_id(0)
    smaller = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, count, BLOCK):
        at = first + tl.arange(0, BLOCK)
        smaller += (tl.load(keys + at, at < count, other=own) < own).to(tl.int32)
    start = tl.sum(smaller)
    stop = start
    for first in range(0, count, BLOCK):
        at = first + tl.arange(0, BLOCK)
        is_own = tl.load(keys + at, at < count, other=-1) == own
        place = stop + tl.cumsum(is_own.to(tl.int32)) - 1
        tl.store(order + place, at, is_own)
        tl.store(sources + place, at // PER_ROW, is_own)
        tl.store(inverse + at, place, is_own)
        stop += tl.sum(is_own.to(tl.int32))
    tl.store(counts + own, stop - start)


def transpose_runs(lengths: Tensor, total: int) -> tuple[Tensor, Tensor, Tensor]:
    (rows, columns), runs = lengths.shape, lengths.numel()
    results = lengths.new_empty(total), lengths.new_empty(total), lengths.new_empty(columns)
    _transpose_runs[(runs,)](lengths.contiguous(), *results, rows, columns, _power_of_2(runs), 256)
    return results


@triton.jit
def _transpose_runs(
    lengths,
    order,
    inverse,
    counts,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    RUNS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    own, run = tl.program_id(0), tl.arange(0, RUNS)
    every = tl.load(lengths + run, run < ROWS * COLUMNS, other=0)
    in_column = run % COLUMNS == own % COLUMNS
    old_start = tl.sum(tl.where(run < own, every, 0))
    is_before = (run % COLUMNS < own % COLUMNS) | (in_column & (run < own))
    new_start = tl.sum(tl.where(is_before, every, 0))
    tl.store(counts + own, tl.sum(tl.where(in_column, every, 0)), own < COLUMNS)
    length = tl.load(lengths + own)
    for first in range(0, length, BLOCK):
        at = first + tl.arange(0, BLOCK)
        tl.store(order + new_start + at, old_start + at, at < length)
        tl.store(inverse + old_start + at, new_start + at, at < length)


# Norms and RoPE


def _head_tile(width: int) -> tuple[int, int, int]:
    """The rows, columns and warps of a tile that holds whole heads."""
    columns = _power_of_2(width)
    return max(_TILE // columns, 1), columns, min(max(columns // 256, 8), 32)


def norm_and_rotate(
    heads: Tensor,
    query_gain: Tensor | None,
    key_gain: Tensor | None,
    cos: Tensor | None,
    sin: Tensor | None,
    eps: float,
    offset: float,
) -> tuple[Tensor, ...]:
    tokens, groups, slots, width = heads.shape
    per_group = (1,) if slots == 1 else (slots - 2, 1, 1)
    results = tuple(heads.new_empty(tokens, groups * each, width) for each in per_group)
    count, (rows, columns, warps) = tokens * groups * slots, _head_tile(width)
    heads, strides = _with_strides(heads)
    _norm_and_rotate[(_tiles(count, rows),)](
        *(heads, query_gain, key_gain, _dense(cos), _dense(sin)),
        *(*results, None, None)[:3],
        *(count, eps, offset, *strides),
        *(groups, slots, width, 0 if cos is None else cos.shape[-1], rows, columns),
        num_warps=warps,
    )
    return results


def _with_strides(heads: Tensor) -> tuple[Tensor, tuple[int, int]]:
    """The heads with the strides of their tokens and groups, neither of which follows the length.

    They are copied unless their other dimensions are dense.
    """
    _, groups, slots, width = heads.shape
    is_dense = heads.stride(3) == 1 and (slots == 1 or heads.stride(2) == width)
    if not is_dense or (groups > 1 and heads.stride(1) > heads.stride(0)):
        heads = heads.contiguous()
    if heads.is_contiguous():  # a dimension of size 1 may then have any stride
        return heads, (groups * slots * width, slots * width)
    return heads, (heads.stride(0), heads.stride(1) * (groups > 1))


@triton.jit
def _gains(query_gain, key_gain, slot, column, offset, SLOTS: tl.constexpr, WIDTH: tl.constexpr):
    gain = _load(query_gain + column, column < WIDTH)
    if SLOTS > 1:
        gain = tl.where(slot < SLOTS - 2, gain, _load(key_gain + column, column < WIDTH))
    return gain + offset


@triton.jit
def _partners(column, HALF: tl.constexpr):
    """The column with which RoPE pairs each column."""
    return tl.where(column < HALF, column + HALF, column - HALF)


@triton.jit
def _angles(cos, sin, token, column, turns, HALF: tl.constexpr):
    within_half = tl.where(column < HALF, column, column - HALF)
    cosine = _load(cos + token * HALF + within_half, turns)
    return tl.where(turns, cosine, 1.0), _load(sin + token * 2 * HALF + column, turns)


@triton.jit(do_not_specialize=["count"])
def _norm_and_rotate(
    heads,
    query_gain,
    key_gain,
    cos,
    sin,
    query,
    key,
    value,
    count,
    eps,
    offset,
    TOKEN_STRIDE: tl.constexpr,
    GROUP_STRIDE: tl.constexpr,
    GROUPS: tl.constexpr,
    SLOTS: tl.constexpr,
    WIDTH: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    slot, group = row % SLOTS, (row // SLOTS).to(tl.int64)
    token = (row // (SLOTS * GROUPS)).to(tl.int64)
    inside = (row < count) & (column < WIDTH)
    head = heads + token * TOKEN_STRIDE + (group - token * GROUPS) * GROUP_STRIDE + slot * WIDTH
    given = _load(head + column, inside)
    result = given
    if query_gain is not None:
        scale = tl.rsqrt(tl.sum(given * given, 1, keep_dims=True) / WIDTH + eps)
        result = given * scale * _gains(query_gain, key_gain, slot, column, offset, SLOTS, WIDTH)
    if cos is not None:
        turns, other = (row < count) & (column < 2 * HALF), _partners(column, HALF)
        partner = _load(head + other, turns)
        if query_gain is not None:
            partner *= scale * _gains(query_gain, key_gain, slot, other, offset, SLOTS, WIDTH)
        cosine, sine = _angles(cos, sin, token, column, turns, HALF)
        result = result * cosine + partner * sine
    if SLOTS == 1:
        tl.store(query + group * WIDTH + column, result, inside)
    else:
        at = (group * (SLOTS - 2) + slot) * WIDTH + column
        tl.store(query + at, result, inside & (slot < SLOTS - 2))
        tl.store(key + group * WIDTH + column, result, inside & (slot == SLOTS - 2))
        tl.store(value + group * WIDTH + column, given, inside & (slot == SLOTS - 1))


_TILES_A_PROGRAM = 8  # each program writes one partial sum of the gains' gradients


def norm_and_rotate_backward(
    of_query: Tensor,
    of_key: Tensor | None,
    of_value: Tensor | None,
    heads: Tensor | None,
    query_gain: Tensor | None,
    key_gain: Tensor | None,
    cos: Tensor | None,
    sin: Tensor | None,
    eps: float,
    offset: float,
) -> tuple[Tensor, Tensor | None]:
    tokens, queries, width = of_query.shape
    groups = queries if of_key is None else of_key.shape[1]
    slots = 1 if of_key is None else queries // groups + 2
    count, (rows, columns, warps) = tokens * groups * slots, _head_tile(width)
    programs = _tiles(count, rows * _TILES_A_PROGRAM)
    of_heads, sums, strides = of_query.new_empty(tokens, groups, slots, width), None, (0, 0)
    if heads is not None:
        heads, strides = _with_strides(heads)
        sums = heads.new_empty(programs, min(slots, 2), width, dtype=torch.float32)
    _norm_and_rotate_backward[(programs,)](
        *map(_dense, (of_query, of_key, of_value)),
        *(heads, query_gain, key_gain, _dense(cos), _dense(sin), of_heads, sums),
        *(count, eps, offset, *strides),
        *(groups, slots, width, 0 if cos is None else cos.shape[-1], rows, columns),
        _TILES_A_PROGRAM,
        num_warps=warps,
    )
    return of_heads, None if sums is None else sums.sum(0)


@triton.jit
def _incoming(
    of_query, of_key, group, slot, column, mask, SLOTS: tl.constexpr, WIDTH: tl.constexpr
):
    """The gradient of each row that is a query or a key, and 0 for a value."""
    if SLOTS == 1:
        found = _load(of_query + group * WIDTH + column, mask)
    else:
        at = (group * (SLOTS - 2) + slot) * WIDTH + column
        found = _load(of_query + at, mask & (slot < SLOTS - 2))
        found += _load(of_key + group * WIDTH + column, mask & (slot == SLOTS - 2))
    return found


@triton.jit(do_not_specialize=["count"])
def _norm_and_rotate_backward(
    of_query,
    of_key,
    of_value,
    heads,
    query_gain,
    key_gain,
    cos,
    sin,
    of_heads,
    sums,
    count,
    eps,
    offset,
    TOKEN_STRIDE: tl.constexpr,
    GROUP_STRIDE: tl.constexpr,
    GROUPS: tl.constexpr,
    SLOTS: tl.constexpr,
    WIDTH: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILES: tl.constexpr,
):
    column = tl.arange(0, COLUMNS)[None, :]
    of_query_gain = tl.zeros((ROWS, COLUMNS), tl.float32)
    of_key_gain = tl.zeros((ROWS, COLUMNS), tl.float32)
    for tile in range(TILES):
        row = ((tl.program_id(0) * TILES + tile) * ROWS + tl.arange(0, ROWS))[:, None]
        slot, group = row % SLOTS, (row // SLOTS).to(tl.int64)
        token = (row // (SLOTS * GROUPS)).to(tl.int64)
        inside = (row < count) & (column < WIDTH)
        result = _incoming(of_query, of_key, group, slot, column, inside, SLOTS, WIDTH)
        if cos is not None:
            turns, other = (row < count) & (column < 2 * HALF), _partners(column, HALF)
            partner = _incoming(of_query, of_key, group, slot, other, turns, SLOTS, WIDTH)
            cosine, sine = _angles(cos, sin, token, column, turns, HALF)
            result = result * cosine - partner * sine
        if heads is not None:
            at = token * TOKEN_STRIDE + (group - token * GROUPS) * GROUP_STRIDE + slot * WIDTH
            given = _load(heads + at + column, inside)
            scale = tl.rsqrt(tl.sum(given * given, 1, keep_dims=True) / WIDTH + eps)
            normed = given * scale
            if SLOTS == 1:
                of_query_gain += result * normed
            else:
                of_query_gain += tl.where(slot < SLOTS - 2, result * normed, 0.0)
                of_key_gain += tl.where(slot == SLOTS - 2, result * normed, 0.0)
            result *= _gains(query_gain, key_gain, slot, column, offset, SLOTS, WIDTH)
            along = tl.sum(result * normed, 1, keep_dims=True) / WIDTH
            result = (result - normed * along) * scale
        if SLOTS > 1:
            result += _load(of_value + group * WIDTH + column, inside & (slot == SLOTS - 1))
        tl.store(of_heads + row.to(tl.int64) * WIDTH + column, result, inside)
    if heads is not None:
        own = sums + tl.program_id(0).to(tl.int64) * WIDTH * (1 + (SLOTS > 1)) + column
        tl.store(own, tl.sum(of_query_gain, 0, keep_dims=True), column < WIDTH)
        if SLOTS > 1:
            tl.store(own + WIDTH, tl.sum(of_key_gain, 0, keep_dims=True), column < WIDTH)


# Log-probabilities


def softmax_sums(
    logits: Tensor, targets: Tensor, real: int, scale: float, cap: float | None
) -> Tensor:
    count, width = logits.shape
    sums = logits.new_empty(count, 4, dtype=torch.float32)
    inputs = logits.contiguous(), targets.contiguous()
    _softmax_sums[(count,)](
        *inputs, sums, real, scale, cap, width, min(_power_of_2(width), 8192), num_warps=8
    )
    return sums


@triton.jit
def _capped(logits, cap):
    """Apply any soft cap, with tanh(x) = 2 sigmoid(2x) - 1."""
    if cap is not None:
        logits = cap * (2 * tl.sigmoid(logits * (2 / cap)) - 1)
    return logits


@triton.jit(do_not_specialize=["real"], do_not_specialize_on_alignment=["targets"])
def _softmax_sums(
    logits, targets, sums, real, scale, cap, WIDTH: tl.constexpr, COLUMNS: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    highest = tl.full((), _LOWEST, tl.float32)
    total = tl.zeros((COLUMNS,), tl.float32)
    weighted = tl.zeros((COLUMNS,), tl.float32)
    for first in range(0, WIDTH, COLUMNS):
        column = first + tl.arange(0, COLUMNS)
        scaled = _capped(_load(logits + row * WIDTH + column, column < WIDTH), cap) * scale
        scaled = tl.where(column < real, scaled, _LOWEST)
        higher = tl.maximum(highest, tl.max(scaled))
        drop, shifted = highest - higher, scaled - higher
        terms = tl.where(column < real, tl.exp(shifted), 0.0)
        weighted = (weighted + drop * total) * tl.exp(drop) + terms * shifted
        total = total * tl.exp(drop) + terms
        highest = higher
    target = tl.load(targets + row)
    chosen = _load(logits + row * WIDTH + target, (target >= 0) & (target < real))
    tl.store(sums + row * 4, highest)
    tl.store(sums + row * 4 + 1, tl.sum(total))
    tl.store(sums + row * 4 + 2, tl.sum(weighted))
    tl.store(sums + row * 4 + 3, _capped(chosen, cap) * scale)


def softmax_backward(
    logits: Tensor, targets: Tensor, per_row: Tensor, real: int, scale: float, cap: float | None
) -> None:
    (count, width), columns = logits.shape, min(_power_of_2(logits.shape[1]), 4096)
    assert logits.is_contiguous()
    inputs = logits, targets.contiguous(), per_row.contiguous()
    _softmax_backward[(count * _tiles(width, columns),)](
        *inputs, real, scale, cap, width, columns, num_warps=8
    )


@triton.jit(do_not_specialize=["real"], do_not_specialize_on_alignment=["targets"])
def _softmax_backward(
    logits, targets, per_row, real, scale, cap, WIDTH: tl.constexpr, COLUMNS: tl.constexpr
):
    tiles: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    row = (tl.program_id(0) // tiles).to(tl.int64)
    column = tl.program_id(0) % tiles * COLUMNS + tl.arange(0, COLUMNS)
    own = per_row + row * 5
    highest, log_total, entropy = tl.load(own), tl.load(own + 1), tl.load(own + 2)
    of_logprob, of_entropy = tl.load(own + 3), tl.load(own + 4)
    capped = _capped(_load(logits + row * WIDTH + column, column < WIDTH), cap)
    logprobs = capped * scale - highest - log_total
    probs, is_target = tl.exp(logprobs), (column == tl.load(targets + row)).to(tl.float32)
    result = (of_logprob * (is_target - probs) - of_entropy * probs * (logprobs + entropy)) * scale
    if cap is not None:
        result *= 1 - (capped / cap) * (capped / cap)
    tl.store(logits + row * WIDTH + column, tl.where(column < real, result, 0.0), column < WIDTH)


# The experts' weight gradients

_PRODUCT_TILE = 128, 128, 64  # of the output's width, the input's width, and the rows
_PRODUCT_OPTIONS = {"num_warps": 8, "num_stages": 3}


def add_grouped_product(gradient: Tensor, rows: Tensor, total: Tensor, ends: Tensor) -> None:
    experts, width_out, width_in = total.shape
    assert total.is_contiguous()
    tiles = _tiles(width_out, _PRODUCT_TILE[0]) * _tiles(width_in, _PRODUCT_TILE[1])
    inputs = gradient.contiguous(), rows.contiguous(), total, ends
    _add_grouped_product[tiles, experts](
        *inputs, width_out, width_in, *_PRODUCT_TILE, **_PRODUCT_OPTIONS
    )


@triton.jit
def _add_grouped_product(
    gradient,
    rows,
    total,
    ends,
    width_out,
    width_in,
    OUT: tl.constexpr,
    IN: tl.constexpr,
    ROWS: tl.constexpr,
):
    expert, tiles_in = tl.program_id(1), tl.cdiv(width_in, IN)
    start = tl.load(ends + expert - 1, expert > 0, other=0)
    count = tl.load(ends + expert) - start
    if count > 0:
        out = tl.program_id(0) // tiles_in * OUT + tl.arange(0, OUT)
        into = tl.program_id(0) % tiles_in * IN + tl.arange(0, IN)
        row = tl.arange(0, ROWS)[:, None]
        left = gradient + start.to(tl.int64) * width_out
        right = rows + start.to(tl.int64) * width_in
        product = tl.zeros((OUT, IN), tl.float32)
        for first in range(0, count, ROWS):
            is_row = row < count - first
            a = tl.load(left + (row * width_out + out), is_row & (out < width_out), other=0.0)
            b = tl.load(right + (row * width_in + into), is_row & (into < width_in), other=0.0)
            product = tl.dot(tl.trans(a), b, product)
            left += ROWS * width_out
            right += ROWS * width_in
        own = total + expert.to(tl.int64) * width_out * width_in + (out[:, None] * width_in + into)
        inside = (out[:, None] < width_out) & (into < width_in)
        tl.store(own, _load(own, inside) + product, inside)
