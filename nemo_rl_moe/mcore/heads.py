"""RMSNorm and RoPE of attention heads in one pass over them, for GPUs.

Heads are [token, group, slot, width]. With one slot, all are treated alike. With more, they are
the output of Megatron's `linear_qkv`: a group's query heads, then its key, then its value.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_rl_moe.gpu.fused import Draw, fused

Pair = tuple[Tensor | None, Tensor | None]


def normed_and_rotated(
    heads: Tensor,
    gains: Pair = (None, None),
    rotation: Pair = (None, None),
    eps: float = 0.0,
    zero_centred: bool = False,
) -> tuple[Tensor, ...]:
    """Return the queries, and any keys and values, each as [token, head, width].

    `gains` are the weights of the queries' and the keys' norms. `rotation` is a `Rotation`, which
    turns the start of each head. Either may be left out.
    """
    run = _NormAndRotate.apply if torch.is_grad_enabled() else norm_and_rotate
    return run(heads, *gains, *rotation, float(eps), float(zero_centred))


def _sample(draw: Draw, heads: Tensor, *more: Any) -> list[Any]:
    gains, rotation, numbers = more[:2], more[2:4], more[4:]
    angles: list[Tensor | None] = [None, None]
    if rotation[0] is not None:  # the gradient is right only for the sines of a true rotation
        cos, sin = draw.rows(rotation[0]), draw.rows(rotation[0])
        angles = [cos, torch.cat([-sin, sin], dim=2)]
    return [draw.rows(heads), *map(draw.like, gains), *angles, *numbers]


@fused(_sample)
def norm_and_rotate(
    heads: Tensor,
    query_gain: Tensor | None,
    key_gain: Tensor | None,
    cos: Tensor | None,
    sin: Tensor | None,
    eps: float,
    offset: float,
) -> tuple[Tensor, ...]:
    def changed(part: Tensor, gain: Tensor | None) -> Tensor:
        wide = part.flatten(1, 2).float()
        if gain is not None:
            wide = F.rms_norm(wide, gain.shape, gain.float() + offset, eps)
        if cos is not None and sin is not None:
            turning, rest = wide.tensor_split([2 * cos.shape[-1]], dim=2)
            pairs = turning.unflatten(2, (2, -1))
            wide = torch.cat([(pairs * cos + pairs.flip(2) * sin).flatten(2), rest], dim=2)
        return wide.to(heads.dtype)

    if heads.shape[2] == 1:
        return (changed(heads, query_gain),)
    query, key, value = heads.tensor_split([-2, -1], dim=2)
    return changed(query, query_gain), changed(key, key_gain), value.squeeze(2).clone()


@fused(lambda draw, *given: [*map(draw.rows, given[:3]), *_sample(draw, *given[3:])])
def norm_and_rotate_backward(
    of_query: Tensor,
    of_key: Tensor | None,
    of_value: Tensor | None,
    heads: Tensor | None,
    query_gain: Tensor | None,
    key_gain: Tensor | None,
    *more: Any,
) -> tuple[Tensor, Tensor | None]:
    """Return the gradient of the heads, and in float32 that of the gains, [gain, width].

    Without a norm the gradient does not depend on the heads, so they are not given.
    """
    if heads is None:
        tokens, queries, width = of_query.shape
        groups = queries if of_key is None else of_key.shape[1]
        slots = 1 if of_key is None else queries // groups + 2
        heads = of_query.new_zeros(tokens, groups, slots, width)
    gains = [gain.float() for gain in (query_gain, key_gain) if gain is not None]
    leaves = [each.detach().requires_grad_() for each in (heads, *gains)]
    with torch.enable_grad():
        results = norm_and_rotate.plain(*[*leaves, None, None][:3], *more)
    incoming = [each for each in (of_query, of_key, of_value) if each is not None]
    of_heads, *of_gains = torch.autograd.grad(results, leaves, incoming)
    return of_heads, torch.stack(of_gains) if gains else None


class _NormAndRotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, *more: Any) -> tuple[Tensor, ...]:
        tensors, ctx.numbers = more[:4], more[4:]
        ctx.save_for_backward(None if tensors[0] is None else heads, *tensors)
        return norm_and_rotate(heads, *more)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        of_heads, of_gains = norm_and_rotate_backward(
            *[*incoming, None, None][:3], *ctx.saved_tensors, *ctx.numbers
        )
        gradients = [of_heads, *(() if of_gains is None else of_gains.to(of_heads.dtype))]
        return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))
