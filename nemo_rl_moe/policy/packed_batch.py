"""A microbatch as one rank's tensors: a flat list of tokens, with each prompt once."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from megatron.core import parallel_state, tensor_parallel
from numpy.typing import NDArray
from torch import Tensor

from nemo_rl_moe.algorithms.loss import LossTokens
from nemo_rl_moe.mcore.attention import AttentionBackend
from nemo_rl_moe.mcore.model import PolicyModel
from nemo_rl_moe.mcore.router import Routing
from nemo_rl_moe.mcore.rows import to_device
from nemo_rl_moe.mcore.segments import EVERY_GROUP, Scan, SpanScan
from nemo_rl_moe.mcore.spans import AttentionOptions, Span, SpanAttention
from nemo_rl_moe.types import Episode, Microbatch


class _Rows:
    """The whole microbatch, before context parallelism splits it."""

    def __init__(self, microbatch: Microbatch) -> None:
        size = microbatch.length
        self.tokens, self.positions, self.sequences = (np.zeros(size, np.int64) for _ in range(3))
        self.weights, self.recorded = np.zeros(size, np.float32), np.zeros(size, np.float32)
        self.routes: Any = None
        self.spans: list[Span] = []
        self.predictors: list[int] = []  # for each episode's token, the row whose logits give it
        at = count = 0
        for group in microbatch.groups:
            prompt = range(at, at + len(group.prompt))
            self._place(prompt, group.prompt, 0, (), count + 1)
            at = prompt.stop
            for episode in group.episodes:
                count += 1
                rows = range(at, at + len(episode.tokens) - 1)
                self._place(rows, episode.tokens[:-1], len(prompt), (prompt,), count)
                self._count(prompt, rows, episode.routes)
                self.predictors += [prompt[-1], *rows]
                at = rows.stop
        self._place(range(at, size), 0, 0, (), 0)

    def _place(
        self, rows: range, tokens: Any, position: int, seen: tuple[range, ...], sequence: int
    ) -> None:
        if rows:
            part = slice(rows.start, rows.stop)
            self.tokens[part], self.sequences[part] = tokens, sequence
            self.positions[part] = np.arange(position, position + len(rows))
            self.spans.append(Span(rows, (*seen, rows)))

    def _count(self, prompt: range, own: range, routes: Any) -> None:
        if routes is not None and self.routes is None:
            self.routes = np.zeros((len(self.tokens), *routes.shape[1:]), routes.dtype)
        for rows, first in ((prompt, 0), (own, len(prompt))):
            self.weights[rows.start : rows.stop] += 1
            if routes is not None:
                self.recorded[rows.start : rows.stop] += 1
                self.routes[rows.start : rows.stop] = routes[first : first + len(rows)]


def _context_chunks(length: int, ranks: int, rank: int) -> list[range]:
    """A CP rank's rows: an early and a late chunk, as later tokens attend to more."""
    if ranks == 1:
        return [range(length)]
    size = length // (2 * ranks)
    return [range(chunk * size, (chunk + 1) * size) for chunk in (rank, 2 * ranks - 1 - rank)]


def _local_spans(spans: list[Span], chunks: list[range]) -> Iterator[Span]:
    for index, chunk in enumerate(chunks):
        shift = index * len(chunk) - chunk.start
        for span in spans:
            start, stop = max(span.queries.start, chunk.start), min(span.queries.stop, chunk.stop)
            if start < stop:
                yield Span(
                    range(start + shift, stop + shift),
                    (*span.keys[:-1], range(span.queries.start, stop)),
                )


def _joined(arrays: list[Any], dtype: type) -> NDArray[Any]:
    """Concatenate the arrays. A microbatch that is all padding has none."""
    return np.concatenate([np.empty(0, dtype), *arrays])


class PackedBatch:
    """One rank's inputs for a microbatch: tokens, attention spans, routes and loss targets."""

    def __init__(self, microbatch: Microbatch, model: PolicyModel) -> None:
        self.model = model
        self.cp_group = parallel_state.get_context_parallel_group()
        cp_size, cp_rank = self.cp_group.size(), self.cp_group.rank()
        self._rows = rows = _Rows(microbatch)

        chunks = [_context_chunks(microbatch.length, cp_size, rank) for rank in range(cp_size)]
        rows_by_rank = [
            np.concatenate([np.arange(c.start, c.stop) for c in each]) for each in chunks
        ]
        own = rows_by_rank[cp_rank]
        # Where CP's all-gather puts each row.
        gathered_at = np.argsort(np.concatenate(rows_by_rank))
        spans = list(_local_spans(rows.spans, chunks[cp_rank]))
        self.attention = SpanAttention(spans, model.device, gathered_at)
        self.scan = None
        if model.spec.model.options.recurrent:
            self.scan = SpanScan(rows.spans, gathered_at, model.device)
        self._routed = model.own_tokens(torch.from_numpy(own)).numpy()

        episodes = [episode for group in microbatch.groups for episode in group.episodes]
        mask = _joined([episode.loss_mask for episode in episodes], np.bool_)
        self.loss_tokens = self._loss_tokens(microbatch, episodes, mask)

        # The tokens with loss that this CP rank predicts: their places among all, rows and ids.
        targets = _joined([episode.tokens for episode in episodes], np.int64)[mask]
        predictors = np.array(rows.predictors, np.int64)[mask]
        holder, row = np.divmod(gathered_at[predictors], len(own))
        here = np.flatnonzero(holder == cp_rank)
        self.tokens, self.positions, self.predicted, self.predictors, self.targets = to_device(
            model.device, rows.tokens[own], rows.positions[own], here, row[here], targets[here]
        )

    def _loss_tokens(
        self, microbatch: Microbatch, episodes: list[Episode], mask: NDArray[np.bool_]
    ) -> LossTokens:
        lengths = np.array([len(episode.tokens) for episode in episodes], np.int64)
        sequence = np.repeat(np.arange(len(episodes)), lengths)[mask]
        advantages = [a for group in microbatch.groups for a in group.advantages]
        per_token = [np.full(n, a, np.float32) for n, a in zip(lengths, advantages, strict=True)]
        logprobs = _joined([episode.logprobs for episode in episodes], np.float32)
        columns = {
            name: np.concatenate([empty, *(episode.columns[name] for episode in episodes)])
            for name, empty in microbatch.columns.items()
        }
        return LossTokens(
            sequence=self._tensor(sequence),
            lengths=self._tensor(np.bincount(sequence, minlength=len(episodes))),
            advantages=self._tensor(_joined(per_token, np.float32)[mask]),
            rollout=self._tensor(logprobs[mask]),
            columns={name: self._tensor(column[mask]) for name, column in columns.items()},
        )

    def _tensor(self, array: Any) -> Tensor:
        return torch.from_numpy(array).to(self.model.device)

    def routing(self, by_sequence: bool = False, **more: Any) -> Routing:
        rows, own = self._rows, self._routed
        weights, recorded = self._tensor(np.stack([rows.weights[own], rows.recorded[own]]))
        return Routing(
            weights=weights,
            recorded=recorded,
            rollout=None if rows.routes is None else self._tensor(rows.routes[own]),
            sequences=self._tensor(rows.sequences[own]) if by_sequence else None,
            sequence_count=len(self.loss_tokens.lengths),
            **more,
        )

    @property
    def attention_backend(self) -> AttentionBackend:
        return AttentionBackend(self._attend, self._recur)

    def _recur(self, _layer: int, inputs: Tensor, mixer: Scan) -> Tensor:
        """Run a recurrent layer's scan. Under CP, each rank scans all tokens of some groups."""
        assert self.scan is not None
        ranks, rank = self.cp_group.size(), self.cp_group.rank()
        if ranks == 1:
            return self.scan(inputs, mixer, EVERY_GROUP)
        share = inputs.shape[1] // ranks
        by_rank = inputs.unflatten(1, (ranks, share)).transpose(0, 1).flatten(0, 1)
        tokens = tensor_parallel.all_to_all(self.cp_group, by_rank)
        output = self.scan(tokens, mixer, slice(rank * share, (rank + 1) * share))
        own = tensor_parallel.all_to_all(self.cp_group, output)
        return own.unflatten(0, (ranks, -1)).transpose(0, 1).flatten(1, 2)

    def _attend(
        self, _layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: AttentionOptions
    ) -> Tensor:
        if self.cp_group.size() > 1:
            # The backward of this gather sums each key's gradient back onto the rank that holds it.
            both = tensor_parallel.gather_from_sequence_parallel_region(
                torch.cat([key, value], -1), group=self.cp_group
            )
            key, value = both.split([key.shape[-1], value.shape[-1]], dim=-1)
        return self.attention(query, key, value, scoring)
