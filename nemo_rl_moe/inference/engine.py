"""Generate on one rank's part of the policy."""

import contextlib
import math
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from itertools import accumulate

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from numpy.typing import NDArray
from torch import Tensor

from nemo_rl_moe.inference.caches import Caches
from nemo_rl_moe.inference.drafts import Drafter
from nemo_rl_moe.inference.routes import RouteRecord
from nemo_rl_moe.inference.sampler import sample
from nemo_rl_moe.inference.scheduler import Scheduler
from nemo_rl_moe.inference.sequence import Chunk, Prefix, Sequence
from nemo_rl_moe.mcore.attention import Mixing
from nemo_rl_moe.mcore.network import Network
from nemo_rl_moe.mcore.router import Routing
from nemo_rl_moe.spec.asynchrony import Lookahead
from nemo_rl_moe.spec.capacity import Capacity, Demand
from nemo_rl_moe.spec.policy_spec import PolicySpec
from nemo_rl_moe.types import Episode, Finished, Request, Sampling


class Generation:
    """Requests under way. Every rank of a replica gets them all, and makes the same decisions.

    Nothing that it holds may point back at it: a cycle would keep the KV cache alive into training.
    """

    def __init__(
        self,
        network: Network,
        demands: list[Demand],
        sampling: Sampling,
        on_finished: Callable[[Finished], None] | None = None,
    ) -> None:
        self.network = network
        self.spec = network.spec
        self.sampling = sampling
        self.on_finished = on_finished
        self.policy = self.spec.settings["policy"]
        self.pp_group = parallel_state.get_pipeline_model_parallel_group()
        self.stages = dist.get_process_group_ranks(self.pp_group)
        self.groups: dict[int, list[Sequence]] = {}  # by their request's number
        self.episodes: dict[int, dict[int, Sequence]] = {}  # of several turns, by group and sample
        self.unstarted: dict[Prefix, list[Sequence]] = {}  # their first token follows the prompt
        capacity = self._capacity(demands)
        self.cache = Caches(capacity, network.device)
        engine = self.policy["generation"]["mcore_generation_config"]
        self.scheduler = Scheduler((), capacity, engine["max_tokens"])
        # A slot could not take back a rejected token.
        self.most_drafted = 0 if self.spec.cache_size.per_slot else engine["draft_tokens"]
        self.record = RouteRecord(network)
        self.weight_version = 0

    def _capacity(self, demands: list[Demand]) -> Capacity:
        if not demands:
            return Capacity(1)
        budget = int(self.policy["generation"]["mcore_generation_config"]["buffer_size_gb"] * 2**30)
        return Capacity.of(budget, self.spec.cache_size, demands)

    @property
    def is_in_use(self) -> bool:
        return bool(self.groups or self.episodes)

    def add(self, requests: Mapping[int, Request]) -> None:
        self.scheduler.drop_finished_waiting()  # or an episode's next turn would stand there twice
        for number, request in requests.items():
            self.groups[number] = self._sequences(number, request)
            self.scheduler.waiting += self.groups[number]
            if request.group is not None and request.ends:
                self._end_episodes(request.group, request.ends)

    def _sequences(self, number: int, request: Request) -> list[Sequence]:
        has_routes = self.spec.fields.num_moe_experts > 0
        replay = self.policy["router_replay"]["enabled"]
        room, has_turns = _room(self.spec, request), request.group is not None
        known = {} if request.group is None else self.episodes.setdefault(request.group, {})
        prefix = next((each.prefix for each in known.values()), Prefix(number, request.prompt))
        prefix.keeps_routes = has_routes and (replay or has_turns or 0 in request.samples)
        if self.most_drafted and not prefix.drafter:
            prefix.drafter = Drafter(prefix.tokens.tolist())
        for index in request.samples:
            uniforms = _uniforms((*request.stream, index), room)
            if index not in known:
                known[index] = Sequence(prefix, index, uniforms, has_turns=has_turns)
                # Routes are large, so without replay one sample a group feeds the metric.
                if has_routes and (replay or index == 0):
                    known[index].route_rows = []
            if has_turns:
                known[index].begin_turn(request.history.tolist(), uniforms)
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
        """From now on the network holds this version."""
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
        """Generate until all is done or the time is up. Gives the requests that have ended."""
        deadline, is_late = time.monotonic() + seconds, False
        while not is_late:
            chunks, running = self.scheduler.schedule(), self.scheduler.running
            drafts = [] if chunks else list(map(self._draft, running))
            tokens = sum(len(chunk.rows) for chunk in chunks) + len(drafts) + sum(map(len, drafts))
            most, any_prefill, is_late = self._agree(tokens, bool(chunks), deadline)
            if not most:
                break
            is_fixed = not any_prefill and self._fits_fixed_shapes(most)
            length = most if is_fixed or self.spec.needs_equal_lengths else max(tokens, 1)
            length += -length % self.spec.token_multiple
            self.cache.hold(self.scheduler)
            with self.network.in_fixed_shapes() if is_fixed else contextlib.nullcontext():
                # A replica that is done runs padding while its experts serve the others.
                if chunks or not running:
                    self._prefill(chunks, length)
                else:
                    self._decode(running, drafts, length)
        self.scheduler.retire()
        self._take_routes()
        ended = [n for n, group in self.groups.items() if all(each.finished for each in group)]
        return {
            n: [_episode(each, self.weight_version) for each in self.groups.pop(n)] for n in ended
        }

    def _fits_fixed_shapes(self, tokens: int) -> bool:
        """There a rank takes every rank's tokens, which must be no more than a prefill's."""
        everyones = tokens * self.spec.layout.ep * self.spec.layout.etp // self.spec.token_multiple
        return self.spec.can_dispatch_in_fixed_shapes and everyones <= self.scheduler.max_tokens

    def _agree(self, tokens: int, prefills: bool, deadline: float) -> tuple[int, bool, bool]:
        """Over the next pass's ranks: the most tokens, whether any prefills, and if any is late."""
        is_late = time.monotonic() > deadline
        if self.spec.experts_span_ranks:
            group = None
        elif (
            deadline == math.inf or (group := parallel_state.get_model_parallel_group()).size() == 1
        ):
            return tokens, prefills, is_late
        votes = torch.tensor([tokens, prefills, is_late], device=self.network.device)
        dist.all_reduce(votes, dist.ReduceOp.MAX, group)
        most, any_prefill, any_late = votes.tolist()
        return most, bool(any_prefill), bool(any_late)

    def _take_routes(self) -> None:
        if (routes := self.record.take()) is None:
            return
        for sequence in (each for group in self.groups.values() for each in group):
            if (prefix := sequence.prefix).route_rows:
                prefix.routes, prefix.route_rows = routes[prefix.route_rows], range(0)
            if sequence.route_rows:
                sequence.routes.append(routes[sequence.route_rows])
                sequence.route_rows.clear()

    def _prefill(self, chunks: list[Chunk], length: int) -> None:
        tokens = [token for chunk in chunks for token in chunk.tokens]
        positions = [position for chunk in chunks for position in chunk.positions]
        hidden, chosen = self._forward(tokens, positions, length, self.cache.prefill(chunks))
        groups, last_rows = [], []
        for chunk, end in zip(chunks, accumulate(len(chunk.rows) for chunk in chunks), strict=True):
            self._keep_routes(chunk, chosen, length, end)
            if chunk.sequence is None and chunk.prefix in self.unstarted:
                groups.append(self.unstarted.pop(chunk.prefix))
                last_rows.append(end - 1)
        if groups:
            drawn = self._draw(
                [[s.uniforms[0] for s in group] for group in groups], hidden, last_rows
            )
            for group, firsts, logprobs in zip(groups, *drawn, strict=True):
                for sequence, token, logprob in zip(group, firsts, logprobs, strict=False):
                    self._append(sequence, int(token), logprob)

    def _keep_routes(self, chunk: Chunk, chosen: dict[int, Tensor], length: int, end: int) -> None:
        """Of a chunk that ends at row `end`, unless it is only being computed again."""
        prefix, sequence = chunk.prefix, chunk.sequence
        if sequence is None:
            if prefix.keeps_routes and prefix.routes is None and not prefix.route_rows:
                first = self.record.keep(chosen, length, range(end - len(chunk.rows), end))
                prefix.route_rows = range(first, first + len(chunk.rows))
        elif sequence.route_rows is not None and (new := chunk.rows.stop - sequence.routed) > 0:
            first = self.record.keep(chosen, length, range(end - new, end))
            sequence.route_rows += range(first, first + new)
            sequence.routed += new

    def _draft(self, sequence: Sequence) -> list[int]:
        """Within its last block, its turn, and its share of a pass's tokens."""
        if not (drafter := sequence.prefix.drafter):
            return []
        scheduler = self.scheduler
        most = min(
            self.most_drafted,
            -len(sequence.tokens) % scheduler.capacity.block_size,
            len(sequence.uniforms) - len(sequence.logprobs) - 1,
            scheduler.max_tokens // len(scheduler.running) - 1,
        )
        return drafter.draft(sequence.tokens, most)

    def _decode(self, sequences: list[Sequence], drafts: list[list[int]], length: int) -> None:
        """A row for each one's newest token, and for each token of its draft.

        A row samples with the random number of its place, and counts if all of the draft before it
        was sampled. So drafts change no token.
        """
        rows, uniforms = [], []
        for sequence, draft in zip(sequences, drafts, strict=True):
            for n in range(len(draft) + 1):
                rows.append(
                    replace(sequence, tokens=sequence.tokens + draft[:n]) if n else sequence
                )
                uniforms.append([sequence.uniforms[len(sequence.logprobs) + n]])
        tokens = [row.tokens[-1] for row in rows]
        positions = [len(row.prefix.tokens) + len(row.tokens) - 1 for row in rows]
        hidden, chosen = self._forward(tokens, positions, length, self.cache.decode(rows))
        sampled, logprobs = self._draw(uniforms, hidden, slice(len(rows)))

        kept, first = list[int](), 0
        for sequence, draft in zip(sequences, drafts, strict=True):
            for row, guess in enumerate([*draft, None], first):
                self._append(sequence, int(sampled[row][0]), logprobs[row][0])
                if sequence.route_rows is not None:
                    sequence.route_rows.append(self.record.count + len(kept))
                    sequence.routed += 1
                    kept.append(row)
                if sequence.finished or sequence.tokens[-1] != guess:
                    break
            first += len(draft) + 1
        self.record.keep(chosen, length, kept)

    def _forward(
        self, tokens: list[int], positions: list[int], length: int, mixing: Mixing
    ) -> tuple[Tensor, dict[int, Tensor]]:
        network, gpt, stage = self.network, self.network.gpt, self.pp_group.rank()
        padding = [0] * (length - len(tokens))
        inputs = torch.tensor([tokens + padding, positions + padding], device=network.device)
        if not gpt.pre_process:
            shape = (length // self.spec.token_multiple, 1, network.config.hidden_size)
            received = torch.empty(shape, dtype=network.config.params_dtype, device=network.device)
            dist.recv(received, self.stages[stage - 1], self.pp_group)
            gpt.set_input_tensor(received)
        chosen: dict[int, Tensor] = {}
        hidden = network.forward(inputs[0], inputs[1], mixing, Routing(chosen=chosen))
        if not gpt.post_process:
            dist.send(hidden.contiguous(), self.stages[stage + 1], self.pp_group)
        return hidden, chosen

    def _draw(
        self, uniforms: list[list[float]], hidden: Tensor, rows: list[int] | slice
    ) -> list[list[list[float]]]:
        """Tokens and their log-probabilities, for `uniforms[i]` from the logits of `rows[i]`."""
        network, width = self.network, max(map(len, uniforms))
        drawn = torch.empty(2, len(uniforms), width, dtype=torch.float64, device=network.device)
        if network.gpt.post_process:
            uniforms = [row + [0.0] * (width - len(row)) for row in uniforms]
            logits = network.logits(network.all_tokens(hidden)[rows], self.sampling.temperature)
            logits = tensor_parallel.gather_from_tensor_model_parallel_region(logits)
            logits = logits[:, : self.spec.model.vocab_size]
            drawn[0], drawn[1] = sample(logits, drawn.new_tensor(uniforms), self.sampling)
        if len(self.stages) > 1:
            dist.broadcast(drawn, self.stages[-1], self.pp_group)
        drawn = drawn.cpu()
        if not drawn[1].isfinite().all():
            raise FloatingPointError(
                "the policy's logits are not finite: its weights are damaged, or it has diverged"
            )
        return drawn.tolist()

    def _append(self, sequence: Sequence, token: int, logprob: float) -> None:
        sequence.tokens.append(token)
        sequence.logprobs.append(logprob)
        if drafter := sequence.prefix.drafter:
            drafter.see(sequence.tokens)
        sequence.stopped = token in self.spec.stop_tokens or self._has_stop_string(sequence)
        if self.on_finished and sequence.finished:
            tokens, truncated = np.array(sequence.tokens), not sequence.stopped
            self.on_finished(Finished(sequence.prefix.number, sequence.sample, tokens, truncated))

    def _has_stop_string(self, sequence: Sequence) -> bool:
        strings = self.policy["generation"]["stop_strings"]
        if not strings:
            return False
        # A token holds at least a byte, so a string that ends in the newest one lies within this
        # many.
        count = max(len(string.encode()) for string in strings) + 1
        tail = sequence.tokens[-min(count, len(sequence.logprobs)) :]
        text = self.spec.tokenizer.decode(tail, skip_special_tokens=False)
        return any(string in text for string in strings)


def demands_of(spec: PolicySpec, requests: Collection[Request]) -> list[Demand]:
    # The last token is never fed back.
    return [Demand(1, len(r.prompt), len(r.samples), _room(spec, r) - 1) for r in requests]


def greatest_demand(spec: PolicySpec, lookahead: Lookahead) -> Demand:
    """Of a replica that is given further requests while it works."""
    grpo = spec.settings["grpo"]
    steps = grpo["batch_multiplier"] if grpo["use_dynamic_sampling"] else lookahead.steps + 1
    return Demand(
        math.ceil(steps * grpo["num_prompts_per_step"] / spec.layout.replicas),
        spec.settings["policy"]["max_total_sequence_length"] - 1,
        grpo["num_generations_per_prompt"],
        spec.longest_episode - 1,
    )


def _room(spec: PolicySpec, request: Request) -> int:
    return spec.room_for(request.length, request.max_tokens)


def _uniforms(seed: tuple[int, ...], count: int) -> NDArray[np.float64]:
    # NumPy reads an array as it does the same numbers in a tuple, in a fraction of the time.
    entropy = np.array(seed, np.uint32) if max(seed) < 2**32 else seed
    return np.random.default_rng(entropy).random(count)


def _episode(sequence: Sequence, weight_version: int) -> Episode:
    routes = None
    if sequence.prefix.routes is not None and sequence.route_rows is not None:
        routes = np.concatenate([sequence.prefix.routes, *sequence.routes])
    return Episode.sampled(
        np.array(sequence.tokens[sequence.turn_start :], np.int32),
        np.array(sequence.logprobs, np.float32),
        truncated=not sequence.stopped,
        routes=routes,
        weight_version=weight_version,
        earlier_versions=sequence.earlier_versions,
    )
