"""Attention over all the spans of a pass in one variable-length call of torch's flash kernel.

The kernel needs each span's keys in one piece, so a shared prompt's keys are copied for each span
that reads them. The copies last only for the call: the backward pass makes them again.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from nemo_rl_moe.mcore.rows import to_device
from nemo_rl_moe.moe.permutation import sum_rows

WIDTH_MULTIPLE = 8  # CUDA's fused kernels need a head width that is a multiple of this
WIDEST_HEAD = 256


class VarlenAttention:
    """Causal attention of spans whose queries lie end to end.

    `keys` has the rows that each span reads, and its last query sees all of them.
    """

    def __init__(
        self, queries: Sequence[int], keys: Sequence[NDArray[np.int64]], device: torch.device
    ) -> None:
        self.query_count, key_counts = sum(queries), list(map(len, keys))
        self.longest = max(queries), max(key_counts)
        rows = np.concatenate(keys)
        self.is_in_order = np.array_equal(rows, np.arange(len(rows)))
        readers = np.bincount(rows)
        # `copies` lists the copies of each stored row in turn, and `offsets` where those start.
        self.rows, self.copies, self.offsets, bounds = to_device(
            device,
            rows,
            np.argsort(rows, kind="stable"),
            readers.cumsum() - readers,
            np.cumsum([[0, *queries], [0, *key_counts]], axis=1).ravel(),
        )
        self.bounds = bounds.int().chunk(2)

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int,
        sinks: Tensor | None,
    ) -> Tensor:
        """Attend. Each tensor is [token, head, width], and key heads may be fewer (GQA)."""
        own_width, widest = value.shape[2], max(key.shape[2], value.shape[2])
        width = widest + -widest % WIDTH_MULTIPLE  # the kernel takes only one width
        if len(query) > self.query_count:  # a prefill's padding
            query = query[: self.query_count]
        heads = (
            x if x.shape[2] == width else F.pad(x, (0, width - x.shape[2]))
            for x in (query, key, value)
        )
        options: dict[str, float] = {"scale": scale}
        if window:
            options |= {"window_size_left": window - 1, "window_size_right": 0}
        output = _Flash.apply(*heads, sinks, self, options)
        return output if own_width == width else output[..., :own_width]

    def gathered(self, stored: Tensor) -> Tensor:
        if self.is_in_order:
            return stored[: len(self.rows)]
        return stored.index_select(0, self.rows)

    def summed(self, of_copies: Tensor, stored: Tensor) -> Tensor:
        """Return the gradient of `stored`, from that of what `gathered` made of it."""
        total = of_copies
        if not self.is_in_order:
            total = sum_rows(of_copies.flatten(1), self.copies, self.offsets)
            total = total.unflatten(1, stored.shape[1:])
        unread = len(stored) - len(total)
        return F.pad(total, (0, 0, 0, 0, 0, unread)) if unread else total


class _Flash(torch.autograd.Function):
    """Flash attention with sinks, each of which is one more term in a head's softmax denominator.

    The backward kernel gives the right gradients if the output and log-sum-exp include that term.
    """

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        spans: VarlenAttention,
        options: dict[str, float],
    ) -> Tensor:
        # Not `varlen_attn`, which has no gradient through the log-sum-exp and saves the copies.
        output, logsumexp, *ctx.random_state, _ = torch.ops.aten._flash_attention_forward(
            query,
            *map(spans.gathered, (key, value)),
            *spans.bounds,
            *spans.longest,
            dropout_p=0.0,
            is_causal=True,
            return_debug_mask=False,
            **options,
        )
        if sinks is not None:
            with_sinks = torch.logaddexp(logsumexp, sinks.float()[:, None])  # [head, token]
            output.mul_((logsumexp - with_sinks).exp().T[..., None])
            logsumexp = with_sinks
        ctx.save_for_backward(query, key, value, sinks, output, logsumexp)
        ctx.spans, ctx.options = spans, options
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, output, logsumexp = ctx.saved_tensors
        spans, of_sinks = ctx.spans, None
        of_query, of_keys, of_values = torch.ops.aten._flash_attention_backward(
            gradient.contiguous(),
            query,
            *map(spans.gathered, (key, value)),
            output,
            logsumexp,
            *spans.bounds,
            *spans.longest,
            0.0,
            True,
            *ctx.random_state,
            **ctx.options,
        )
        if ctx.needs_input_grad[3]:
            shares = (sinks.float()[:, None] - logsumexp).exp()
            of_sinks = -(shares * gradient.float().mul_(output).sum(dim=2).T).sum(dim=1)
        of_key, of_value = spans.summed(of_keys, key), spans.summed(of_values, value)
        return of_query, of_key, of_value, of_sinks, None, None
