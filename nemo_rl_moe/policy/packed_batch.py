"""A microbatch as one rank's tensors: a flat list of tokens, with each shared prefix once."""

import copy
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from megatron.core import parallel_state, tensor_parallel
from numpy.typing import NDArray
from torch import Tensor

from nemo_rl_moe.algorithms.loss import LossTokens
from nemo_rl_moe.algorithms.prefix_tree import GroupRows, Path, Runs, indices
from nemo_rl_moe.mcore.attention import AttentionBackend
from nemo_rl_moe.mcore.contexts import Contexts, SpanContexts
from nemo_rl_moe.mcore.model import PolicyModel
from nemo_rl_moe.mcore.router import Routing
from nemo_rl_moe.mcore.rows import to_device
from nemo_rl_moe.mcore.segments import EVERY_GROUP, Scan, SpanScan
from nemo_rl_moe.mcore.spans import AttentionOptions, Span, SpanAttention
from nemo_rl_moe.mcore.sparse import attend_to_positions
from nemo_rl_moe.spec.batching import shares_prompts
from nemo_rl_moe.types import Microbatch


class _Rows:
    """The whole microbatch, before context parallelism splits it."""

    def __init__(self, microbatch: Microbatch, shares: bool) -> None:
        size = microbatch.length
        self.tokens, self.positions, self.sequences = (np.zeros(size, np.int64) for _ in range(3))
        self.weights, self.recorded = np.zeros(size, np.float32), np.zeros(size, np.float32)
        self.routes: Any = None
        self.spans: list[Span] = []
        self.paths: list[Path] = []
        self._predictors: list[NDArray[np.int64]] = []
        self._targets: list[NDArray[np.int32]] = []
        at = 0
        for group in microbatch.groups:
            rows = GroupRows.of(group, shares, at, microbatch.part)
            for tokens, seen in rows.spans:
                self._place(tokens, seen)
            for path in rows.paths:
                self._count(path)
            at += rows.length
        if at < size:
            self._place(0, (range(at, size),))
        # Each token with loss: the row whose logits give it, and its id.
        self.predictors = _joined(self._predictors, np.int64)
        self.targets = _joined(self._targets, np.int64)

    def _place(self, tokens: Any, seen: Runs) -> None:
        rows, end = seen[-1], sum(map(len, seen))
        self.tokens[rows.start : rows.stop] = tokens
        self.positions[rows.start : rows.stop] = np.arange(end - len(rows), end)
        self.spans.append(Span(rows, seen))

    def _count(self, path: Path) -> None:
        episode, rows = path.episode, indices(path.rows)
        self.paths.append(path)
        self.weights[rows] += 1
        self.sequences[rows] = len(self.paths)
        if episode.routes is not None:
            if self.routes is None:
                shape = len(self.tokens), *episode.routes.shape[1:]
                self.routes = np.zeros(shape, episode.routes.dtype)
            self.recorded[rows] += 1
            self.routes[rows] = episode.routes[indices(path.routes)]
        with_loss = path.with_loss
        self._predictors.append(rows[len(rows) - len(path.own) + with_loss])
        self._targets.append(episode.tokens[path.own.start + with_loss])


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


class _OnDemand(Mapping[str, Tensor]):
    """Columns that stay on the host until they are read, as a whole step's can take gigabytes."""

    def __init__(self, arrays: Mapping[str, NDArray[Any]], device: torch.device) -> None:
        self.arrays, self.device = arrays, device

    def __getitem__(self, name: str) -> Tensor:
        return torch.from_numpy(self.arrays[name]).to(self.device)

    def __contains__(self, name: object) -> bool:
        return name in self.arrays

    def __iter__(self) -> Iterator[str]:
        return iter(self.arrays)

    def __len__(self) -> int:
        return len(self.arrays)


@dataclass
class _LossState:
    """What the loss reads. All parts of an episode have the same object, which covers all of it."""

    tokens: LossTokens
    outputs: dict[object, Tensor] = field(default_factory=dict)  # each part's latest, detached


class PackedBatch:
    """One rank's inputs for a microbatch: tokens, attention spans, routes and loss targets."""

    def __init__(
        self, microbatch: Microbatch, model: PolicyModel, previous: "PackedBatch | None" = None
    ) -> None:
        self.model, self.microbatch = model, microbatch
        self.cp_group = parallel_state.get_context_parallel_group()
        cp_size, cp_rank = self.cp_group.size(), self.cp_group.rank()
        shares = shares_prompts(model.spec.settings, model.spec.fields)
        self._rows = rows = _Rows(microbatch, shares)

        chunks = [_context_chunks(microbatch.length, cp_size, rank) for rank in range(cp_size)]
        rows_by_rank = [indices(tuple(each)) for each in chunks]
        own = rows_by_rank[cp_rank]
        # Where CP's all-gather puts each row.
        gathered_at = np.argsort(np.concatenate(rows_by_rank))
        spans = list(_local_spans(rows.spans, chunks[cp_rank]))
        self.attention = SpanAttention(spans, model.device, gathered_at)
        self._gathered_at, self._chunks = gathered_at, chunks[cp_rank]
        self.scan = None
        if model.spec.model.options.recurrent:
            self.scan = SpanScan(rows.spans, gathered_at, model.device)
        self._routed = model.own_tokens(torch.from_numpy(own)).numpy()

        self._state: _LossState
        self._computed: range  # the loss tokens that this microbatch computes
        if previous and microbatch.part and microbatch.part.start:
            self._state, first = previous._state, previous._computed.stop
        else:
            self._state, first = _LossState(self._loss_tokens(microbatch)), 0
        self._computed = range(first, first + len(rows.targets))

        # The tokens with loss that this CP rank predicts: their places among all, rows and ids.
        holder, row = np.divmod(gathered_at[rows.predictors], len(own))
        here = np.flatnonzero(holder == cp_rank)
        inputs = rows.tokens[own], rows.positions[own]
        self.tokens, self.positions, self.predicted, self.predictors, self.targets = to_device(
            model.device, *inputs, first + here, row[here], rows.targets[here]
        )

    @classmethod
    def each_of(cls, microbatches: Sequence[Microbatch], model: PolicyModel) -> list["PackedBatch"]:
        batches: list[PackedBatch] = []
        for microbatch in microbatches:
            batches.append(cls(microbatch, model, batches[-1] if batches else None))
        return batches

    @property
    def loss_tokens(self) -> LossTokens:
        return self._state.tokens

    @loss_tokens.setter
    def loss_tokens(self, tokens: LossTokens) -> None:
        self._state.tokens = tokens

    @property
    def ends_its_episodes(self) -> bool:
        """False for a part that is not the last, whose loss may have read outputs not yet known."""
        part, groups = self.microbatch.part, self.microbatch.groups
        return part is None or part.stop == len(groups[0].episodes[0].branches)

    def for_every_token(self, own: Tensor, call: int) -> Tensor:
        """Extend [value, token] from the tokens that this rank predicts to all `loss_tokens`.

        Other CP ranks and an episode's other parts give the rest, so the gradient covers only
        `own`. `call` numbers the outputs that a loss asks for.
        """
        if self.cp_group.size() == 1 and self.microbatch.part is None:
            return own
        spread = own.new_zeros(len(own), len(self.loss_tokens.rollout))
        spread = spread.index_copy(1, self.predicted, own)
        spread = tensor_parallel.reduce_from_tensor_model_parallel_region(spread, self.cp_group)
        if self.microbatch.part is None:
            return spread
        key, start, stop = (call, own.dtype, len(own)), self._computed.start, self._computed.stop
        others = self._state.outputs.get(key, spread.detach())
        whole = torch.cat([others[:, :start], spread[:, start:stop], others[:, stop:]], dim=1)
        self._state.outputs[key] = whole.detach()
        return whole

    def _loss_tokens(self, microbatch: Microbatch) -> LossTokens:
        episodes = [episode for group in microbatch.groups for episode in group.episodes]
        mask = _joined([episode.loss_mask for episode in episodes], np.bool_)
        lengths = np.array([len(episode.tokens) for episode in episodes], np.int64)
        sequence = np.repeat(np.arange(len(episodes)), lengths)[mask]
        advantages = [a for group in microbatch.groups for a in group.advantages]
        per_token = [np.full(n, a, np.float32) for n, a in zip(lengths, advantages, strict=True)]
        logprobs = _joined([episode.logprobs for episode in episodes], np.float32)
        with_loss = [episode for episode in episodes if episode.num_loss_tokens]
        columns = {
            name: np.concatenate([empty, *(e.columns[name][e.loss_mask] for e in with_loss)])
            for name, empty in microbatch.columns.items()
        }
        return LossTokens(
            sequence=self._tensor(sequence),
            lengths=self._tensor(np.bincount(sequence, minlength=len(episodes))),
            advantages=self._tensor(_joined(per_token, np.float32)[mask]),
            rollout=self._tensor(logprobs[mask]),
            columns=_OnDemand(columns, self.model.device),
        )

    def _tensor(self, array: Any) -> Tensor:
        return torch.from_numpy(array).to(self.model.device)

    def routing(self, by_sequence: bool = False, with_routes: bool = True, **more: Any) -> Routing:
        rows, own = self._rows, self._routed
        routes = rows.routes if with_routes else None
        weights, recorded = self._tensor(np.stack([rows.weights[own], rows.recorded[own]]))
        return Routing(
            weights=weights,
            recorded=recorded,
            rollout=None if routes is None else self._tensor(routes[own]),
            sequences=self._tensor(rows.sequences[own]) if by_sequence else None,
            sequence_count=len(rows.paths),
            **more,
        )

    @property
    def attention_backend(self) -> AttentionBackend:
        return AttentionBackend(self._attend, self._recur, lambda _rows: self._contexts)

    @property
    def spans(self) -> list[Span]:
        """The spans of the whole microbatch, before context parallelism splits it."""
        return self._rows.spans

    def attention_over(self, spans: list[Span]) -> AttentionBackend:
        """An attention backend for other spans over the same rows."""
        other, own = copy.copy(self), list(_local_spans(spans, self._chunks))
        other.attention = SpanAttention(own, self.model.device, self._gathered_at)
        vars(other).pop("_contexts", None)
        return other.attention_backend

    def gathered_parents(self) -> Tensor:
        """For each row that this rank's norms see, where an all-gather puts the row before it.

        A sequence's first row has none, and stands for it.
        """
        parents = np.arange(self.microbatch.length) - 1
        for span in self.spans:
            earlier = [run for run in span.keys[:-1] if run]
            parents[span.queries.start] = earlier[-1][-1] if earlier else span.queries.start
        return self._tensor(self._gathered_at[parents[self._routed]])

    @cached_property
    def _contexts(self) -> Contexts:
        spans, device = self.attention.spans, self.model.device
        return SpanContexts(spans, self._gathered_at, device, self.cp_group)

    def _recur(self, _layer: Hashable, inputs: Tensor, mixer: Scan) -> Tensor:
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
        if scoring.chosen is not None:
            return attend_to_positions(self._contexts, query, key, value, scoring)
        return self.attention(query, key, value, scoring)
