"""Attention for decoding by torch's flash kernel, in half the kernels of `PagedAttention`."""

from itertools import zip_longest

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention

from nemo_rl_moe.inference.paged_attention import newest_slots, rows_by_prefix
from nemo_rl_moe.inference.sequence import Prefix, Sequence
from nemo_rl_moe.mcore.rows import to_device
from nemo_rl_moe.mcore.spans import WIDTH_MULTIPLE, Scoring

_SPLIT = 2048  # keys. One thread block reads a split, so longer ones would leave the GPU idle
_NONE = -1


def flash_takes(keys: Tensor, values: Tensor) -> bool:
    """Of a layer's stores."""
    if not keys.is_cuda or keys.shape[3] % WIDTH_MULTIPLE:
        return False
    return can_use_flash_attention(SDPAParams(keys, keys, values, None, 0.0, False, False))


class FlashDecoding:
    """One call attends over every split of the prompts and the sequences.

    A prompt's split is read once for all of its readers. A visit is a split and one of its readers,
    and a sequence's visits are then weighted by their log-sum-exp. The query heads that share a key
    head are rows of the visit.
    """

    def __init__(self, sequences: list[Sequence], keys: Tensor, query_heads: int) -> None:
        """`keys` is any layer's store: [head, block, token, width]."""
        heads, _, block_size, _ = keys.shape
        repeats = query_heads // heads
        owners: list[tuple[Prefix | Sequence, list[int]]] = [*rows_by_prefix(sequences).items()]
        owners += [(sequence, [row]) for row, sequence in enumerate(sequences)]
        blocks, readers, key_starts, key_counts = (list[int]() for _ in range(4))
        query_starts, visits_of = [0], [list[int]() for _ in sequences]
        for owner, rows in owners:
            for start in range(0, len(owner.tokens), _SPLIT):
                key_starts.append(len(blocks) * block_size + start)
                key_counts.append(min(len(owner.tokens) - start, _SPLIT))
                for row in rows:
                    visits_of[row].append(len(readers))
                    readers.append(row)
                query_starts.append(len(readers) * repeats)
            blocks += owner.blocks
        key_starts.append(len(blocks) * block_size)
        self.most = int(np.diff(query_starts).max()), max(key_counts)

        head, repeat = np.arange(heads), np.arange(repeats)[:, None]
        query_rows = (np.array(readers)[:, None, None] * heads + head) * repeats + repeat
        visits = np.array(list(zip_longest(*visits_of, fillvalue=_NONE))).T[:, None, None]
        # These three are [sequence, head, repeat, visit].
        row, head = visits.clip(min=0) * repeats + repeat, head[:, None, None]
        of_outputs, of_logsumexps = row * heads + head, head * query_starts[-1] + row
        is_padding = np.broadcast_to(visits == _NONE, of_outputs.shape)
        self.newest, self.blocks, self.query_rows, self.bag_starts, bounds, *by_visit = to_device(
            keys.device,
            newest_slots(sequences, block_size),
            blocks,
            query_rows.ravel(),
            np.arange(0, of_outputs.size, visits.shape[3]),
            query_starts + key_starts + key_counts,
            *(each.ravel() for each in (of_outputs, of_logsumexps, is_padding)),
        )
        self.query_starts, self.key_starts, self.key_counts = bounds.int().split(len(key_starts))
        self.of_outputs, self.of_logsumexps, padding = (
            each.view(-1, visits.shape[3]) for each in by_visit
        )
        self.is_padding = padding.bool()

    def __call__(self, keys: Tensor, values: Tensor, query: Tensor, scoring: Scoring) -> Tensor:
        """keys, values [head, block, token, width]; query, result [sequence, query head, width]."""
        heads, width = len(keys), query.shape[2]
        # Not `varlen_attn`, which wraps this in a Python operator that the host would pay for.
        outputs, logsumexps, *_ = torch.ops.aten._flash_attention_forward(
            query.reshape(-1, width).index_select(0, self.query_rows).view(-1, heads, width),
            *(x.index_select(1, self.blocks).flatten(1, 2).transpose(0, 1) for x in (keys, values)),
            self.query_starts,
            self.key_starts,
            *self.most,
            dropout_p=0.0,
            is_causal=False,
            return_debug_mask=False,
            scale=scoring.scale,
            seqused_k=self.key_counts,
        )
        scores = logsumexps.take(self.of_logsumexps).masked_fill_(self.is_padding, -torch.inf)
        if scoring.sinks is not None:
            scores = torch.cat([scores, scoring.sinks.repeat(len(query))[:, None]], dim=1)
        weights = scores.softmax(dim=1)[:, : self.of_outputs.shape[1]].to(query.dtype)
        merged = F.embedding_bag(
            self.of_outputs.flatten(),
            outputs.view(-1, width),
            self.bag_starts,
            mode="sum",
            per_sample_weights=weights.flatten(),
        )
        return merged.view(query.shape)
