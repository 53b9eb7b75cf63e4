"""The built-in engine's loop: schedule, run a forward pass on this rank's shard, and sample."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import accumulate

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from numpy.typing import NDArray

from nemo_rl_moe.engines.builtin.caches import Caches
from nemo_rl_moe.engines.builtin.pipeline import Pass, Pipeline
from nemo_rl_moe.engines.builtin.scheduler import Batch, Scheduler
from nemo_rl_moe.engines.builtin.sequence import Chunk, Drafter, Prefix, RouteRecord, Sequence
from nemo_rl_moe.engines.top_tokens import TopTokens
from nemo_rl_moe.mcore.model import PolicyModel
from nemo_rl_moe.spec.capacity import Capacity, Demand, cache_budget
from nemo_rl_moe.types import Episode, Finished, Request, Sampling


class BuiltInEngine:
    """Generates for the requests under way. Every rank of a replica makes the same decisions.

    Nothing that it holds may point back at it: a cycle would keep the KV cache alive into training.
    """

    def __init__(
        self,
        model: PolicyModel,
        demands: list[Demand],
        sampling: Sampling,
        on_finished: Callable[[Finished], None] | None = None,
    ) -> None:
        self.model = model
        self.spec = model.spec
        self.sampling = sampling
        self.on_finished = on_finished
        self.policy = self.spec.settings["policy"]
        self.groups: dict[int, list[Sequence]] = {}  # by request number
        self.episodes: dict[int, dict[int, Sequence]] = {}  # multi-turn, by group and sample
        self.unstarted: dict[Prefix, list[Sequence]] = {}  # they await their first token
        budget = cache_budget(self.spec.settings)
        capacity = Capacity.of(budget, self.spec.cache_size, demands) if demands else Capacity(1)
        self.cache = Caches(capacity, model.device)
        engine = self.policy["generation"]["mcore_generation_config"]
        self.scheduler = Scheduler((), capacity, engine["max_tokens"], self.spec.layout.pp)
        self.most_drafted = self.spec.cache_size.draft_tokens(self.spec.settings)
        self.record = RouteRecord(model)
        self.top = TopTokens.of(self.spec)
        self.weight_version = 0

    @property
    def is_in_use(self) -> bool:
        return bool(self.groups or self.episodes)

    def add(self, requests: Mapping[int, Request]) -> None:
        self.scheduler.drop_finished_waiting()  # or an episode's next turn would be queued twice
        for number, request in requests.items():
            self.groups[number] = self._sequences(number, request)
            self.scheduler.waiting += self.groups[number]
            if request.group is not None and request.ends:
                self._end_episodes(request.group, request.ends)

    def abort(self, numbers: frozenset[int]) -> None:
        """End these requests' sequences where they stand. The next `run` returns them."""
        for sequence in (each for n in numbers & self.groups.keys() for each in self.groups[n]):
            sequence.uniforms = sequence.uniforms[: len(sequence.logprobs)]
            if sequence in (unstarted := self.unstarted.get(sequence.prefix, [])):
                unstarted.remove(sequence)
                if not unstarted:
                    del self.unstarted[sequence.prefix]
        self.scheduler.retire()

    def _sequences(self, number: int, request: Request) -> list[Sequence]:
        has_routes = self.spec.fields.num_moe_experts > 0
        replay = self.policy["router_replay"]["enabled"]
        room = self.spec.room_for(request.length, request.max_tokens)
        stop_strings = [*(self.policy["generation"]["stop_strings"] or ()), *request.stop_strings]
        has_turns = request.group is not None
        known = {} if request.group is None else self.episodes.setdefault(request.group, {})
        prefix = next((each.prefix for each in known.values()), Prefix(number, request.prompt))
        prefix.keeps_routes = has_routes and (replay or has_turns or 0 in request.samples)
        if self.most_drafted and not prefix.drafter:
            prefix.drafter = Drafter(prefix.tokens.tolist())
        for index in request.samples:
            uniforms = _uniforms((*request.stream, index), room)
            if index not in known:
                known[index] = Sequence(prefix, index, uniforms, has_turns=has_turns)
                # Routes are large, so without replay only one sample per group feeds the metric.
                if has_routes and (replay or index == 0):
                    known[index].route_rows = []
            if has_turns:
                known[index].begin_turn(request.history, uniforms, request.routes_from)
            known[index].stop_strings = stop_strings
            if not known[index].tokens:
                self.unstarted.setdefault(prefix, []).append(known[index])
                prefix.is_cached = False  # its last row's logits are needed, perhaps once more
        return [known[index] for index in request.samples]

    def _end_episodes(self, group: int, samples: range) -> None:
        for index in samples:
            if sequence := self.episodes[group].pop(index, None):
                self.scheduler.release(sequence)
        if not self.episodes[group]:
            del self.episodes[group]

    def note_weights(self, version: int, recompute_kv_cache: bool = False) -> None:
        """Record that the model's weights have this version from now on."""
        if version == self.weight_version:
            return
        for sequence in (each for group in self.groups.values() for each in group):
            unmarked = len(sequence.logprobs) - len(sequence.earlier_versions)
            sequence.earlier_versions += [self.weight_version] * unmarked
        self.weight_version = version
        if recompute_kv_cache:
            self.scheduler.preempt_all()

    @torch.no_grad()
    def run(self, seconds: float = math.inf) -> dict[int, list[Episode]]:
        """Generate until all is done or the time is up, and return the requests that ended."""
        deadline, is_late = time.monotonic() + seconds, False
        pipeline = Pipeline(self.model, self.sampling, self.top.count)
        while True:
            entering, is_late = (None, True) if is_late else self._next_pass(deadline)
            if not entering and pipeline.is_empty:
                break
            if done := pipeline.step(entering):
                self.scheduler.land(done.batch)
                (self._after_decode if done.batch.sequences else self._after_prefill)(done)
        self.scheduler.retire()
        self.record.hand_out(each for group in self.groups.values() for each in group)
        ended = [n for n, group in self.groups.items() if all(each.finished for each in group)]
        return {
            n: [_episode(each, self.weight_version, self.top) for each in self.groups.pop(n)]
            for n in ended
        }

    def _next_pass(self, deadline: float) -> tuple[Pass | None, bool]:
        """The next forward pass, if there is one, and whether the time is up."""
        batch = self.scheduler.schedule()
        self.cache.hold(self.scheduler)
        # A replica with an empty batch runs padding while its experts serve the others.
        entering = self._decode(batch) if batch.sequences else self._prefill(batch)
        tokens = len(entering.tokens)
        most, any_prefill, is_late = self._agree(tokens, bool(batch.chunks), deadline)
        is_fixed = entering.in_fixed_shapes = not any_prefill and self._fits_fixed_shapes(most)
        length = most if is_fixed or self.spec.needs_equal_lengths else max(tokens, 1)
        entering.length = length + -length % self.spec.token_multiple
        return entering if most else None, is_late

    def _fits_fixed_shapes(self, tokens: int) -> bool:
        """Whether a fixed-shape dispatch, which gathers all ranks' tokens, fits `max_tokens`."""
        everyones = tokens * self.spec.layout.ep * self.spec.layout.etp // self.spec.token_multiple
        return self.spec.can_dispatch_in_fixed_shapes and everyones <= self.scheduler.max_tokens

    def _agree(self, tokens: int, prefills: bool, deadline: float) -> tuple[int, bool, bool]:
        """Agree across ranks on the largest token count, any prefill, and any missed deadline."""
        is_late = time.monotonic() > deadline
        if self.spec.experts_span_ranks:
            group = None
        elif (
            deadline == math.inf or (group := parallel_state.get_model_parallel_group()).size() == 1
        ):
            return tokens, prefills, is_late
        votes = torch.tensor([tokens, prefills, is_late], device=self.model.device)
        dist.all_reduce(votes, dist.ReduceOp.MAX, group)
        most, any_prefill, any_late = votes.tolist()
        return most, bool(any_prefill), bool(any_late)

    def _prefill(self, batch: Batch) -> Pass:
        chunks, last_rows, uniforms = batch.chunks, [], []
        for chunk, end in _with_ends(chunks):
            if chunk.sequence is None and chunk.prefix in self.unstarted:
                last_rows.append(end - 1)
                uniforms.append([each.uniforms[0] for each in self.unstarted[chunk.prefix]])
        return Pass(
            batch=batch,
            tokens=[token for chunk in chunks for token in chunk.tokens],
            positions=[position for chunk in chunks for position in chunk.positions],
            attention_backend=self.cache.prefill(chunks),
            sampled_rows=last_rows,
            uniforms=uniforms,
        )

    def _after_prefill(self, done: Pass) -> None:
        groups = []
        for chunk, end in _with_ends(done.batch.chunks):
            self.record.keep_chunk(chunk, done.chosen, done.length, end)
            if chunk.sequence is None and chunk.prefix in self.unstarted:
                groups.append(self.unstarted.pop(chunk.prefix))
        for row, group in enumerate(groups):
            for draw, sequence in enumerate(group):
                self._append(sequence, done, row, draw)

    def _draft(self, sequence: Sequence, batch: Batch) -> list[int]:
        """Guess the next tokens, within the last block, the turn, and a share of the pass."""
        if not (drafter := sequence.prefix.drafter):
            return []
        most = min(
            self.most_drafted,
            -len(sequence.tokens) % self.scheduler.capacity.block_size,
            len(sequence.uniforms) - len(sequence.logprobs) - 1,
            self.scheduler.max_tokens // len(batch.sequences) - 1,
        )
        return drafter.draft(sequence.tokens, most)

    def _decode(self, batch: Batch) -> Pass:
        """Build a decode pass, with a row for each sequence's newest token and each draft token.

        A row samples with the random number of its position, and is accepted only if the draft
        tokens before it were sampled too. So drafts change no token.
        """
        rows, uniforms = [], []
        drafts = [self._draft(sequence, batch) for sequence in batch.sequences]
        for sequence, draft in zip(batch.sequences, drafts, strict=True):
            for n in range(len(draft) + 1):
                rows.append(
                    replace(sequence, tokens=sequence.tokens + draft[:n]) if n else sequence
                )
                uniforms.append([sequence.uniforms[len(sequence.logprobs) + n]])
        return Pass(
            batch=batch,
            tokens=[row.tokens[-1] for row in rows],
            positions=[len(row.prefix.tokens) + len(row.tokens) - 1 for row in rows],
            attention_backend=self.cache.decode(rows),
            sampled_rows=slice(len(rows)),
            uniforms=uniforms,
            drafts=drafts,
        )

    def _after_decode(self, done: Pass) -> None:
        kept, first = list[int](), 0
        for sequence, draft in zip(done.batch.sequences, done.drafts, strict=True):
            for row, guess in enumerate([*draft, None], first):
                self._append(sequence, done, row, 0)
                if sequence.route_rows is not None:
                    sequence.route_rows.append(self.record.count + len(kept))
                    sequence.routed += 1
                    kept.append(row)
                if sequence.finished or sequence.tokens[-1] != guess:
                    break
            first += len(draft) + 1
        self.record.keep(done.chosen, done.length, kept)

    def _append(self, sequence: Sequence, done: Pass, row: int, draw: int) -> None:
        sequence.tokens.append(token := int(done.drawn[row][draw]))
        sequence.logprobs.append(done.logprobs[row][draw])
        if self.top.count:
            sequence.top.append(done.top[row].copy())
        if drafter := sequence.prefix.drafter:
            drafter.see(sequence.tokens)
        sequence.stopped = token in self.spec.stop_tokens or self._has_stop_string(sequence)
        if self.on_finished and sequence.finished:
            tokens, truncated = np.array(sequence.tokens), not sequence.stopped
            self.on_finished(Finished(sequence.prefix.number, sequence.sample, tokens, truncated))

    def _has_stop_string(self, sequence: Sequence) -> bool:
        if not (strings := sequence.stop_strings):
            return False
        # A token holds at least a byte, so a string that ends in the newest one lies within this
        # many.
        count = max(len(string.encode()) for string in strings) + 1
        tail = sequence.tokens[-min(count, len(sequence.logprobs)) :]
        text = self.spec.tokenizer.decode(tail, skip_special_tokens=False)
        return any(string in text for string in strings)


def _with_ends(chunks: list[Chunk]) -> Iterator[tuple[Chunk, int]]:
    return zip(chunks, accumulate(len(chunk.rows) for chunk in chunks), strict=True)


def _uniforms(seed: tuple[int, ...], count: int) -> NDArray[np.float64]:
    # NumPy reads an array as it does the same numbers in a tuple, in a fraction of the time.
    entropy = np.array(seed, np.uint32) if max(seed) < 2**32 else seed
    return np.random.default_rng(entropy).random(count)


def _episode(sequence: Sequence, weight_version: int, top: TopTokens) -> Episode:
    return Episode.sampled(
        np.array(sequence.tokens[sequence.turn_start :], np.int32),
        np.array(sequence.logprobs, np.float32),
        truncated=not sequence.stopped,
        routes=sequence.wanted_routes(),
        weight_version=weight_version,
        earlier_versions=sequence.earlier_versions,
        columns=top.columns(np.stack(sequence.top)) if sequence.top else None,
    )
