"""Generate on one rank's part of the policy."""

from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from numpy.typing import NDArray
from torch import Tensor

from nemo_rl_moe.algorithms.sampling import sample
from nemo_rl_moe.backend.attention import Attend
from nemo_rl_moe.backend.network import Network
from nemo_rl_moe.backend.router import Routing
from nemo_rl_moe.batch import Completion, Finished, Request, Routes, Sampling
from nemo_rl_moe.plan.capacity import Capacity, cache_bytes_per_token
from nemo_rl_moe.rollout.cache import KVCache
from nemo_rl_moe.rollout.routes import RouteRecord
from nemo_rl_moe.rollout.scheduler import Draft, Job, Scheduler


class Generation:
    """One call's worth of requests. Every rank of a replica gets the same ones, and makes the same decisions."""

    def __init__(
        self, network: Network, requests: Sequence[Request], sampling: Sampling, tell: Callable[[Finished], None] | None
    ) -> None:
        self.network, self.spec, self.sampling, self.tell = network, network.spec, sampling, tell
        self.policy = self.spec.settings["policy"]
        self.jobs = [Job(request, number) for number, request in enumerate(requests)]
        self.pp_group = parallel_state.get_pipeline_model_parallel_group()
        self.stages = dist.get_process_group_ranks(self.pp_group)
        self.cache = KVCache(self._capacity(requests), network.device)
        max_tokens = self.policy["generation"]["mcore_generation_config"]["max_tokens"]
        self.scheduler = Scheduler(self.jobs, self.cache.capacity, max_tokens, self._drafts)
        self.record = RouteRecord(network)

    def _room(self, request: Request) -> int:
        return min(self.spec.longest_completion, self.policy["max_total_sequence_length"] - len(request.prompt))

    def _capacity(self, requests: Sequence[Request]) -> Capacity:
        if not requests:
            return Capacity(0, 0, 0, 0)
        engine, groups = self.policy["generation"]["mcore_generation_config"], [len(r.samples) for r in requests]
        wanted = Capacity(
            prompts=len(requests),
            prompt_tokens=max(len(request.prompt) for request in requests),
            sequences=min(sum(groups), engine["max_tokens"]),
            new_tokens=max(map(self._room, requests)) - 1,  # the last token is never fed back
        )
        # By the largest stage, so that every stage comes to the same schedule.
        per_token = cache_bytes_per_token(self.spec.fields, self.spec.largest_stage)
        return Capacity.within(int(engine["buffer_size_gb"] * 2**30) // per_token, wanted, max(groups))

    def _drafts(self, job: Job) -> list[Draft]:
        request, replay = job.request, self.policy["router_replay"]["enabled"]
        return [
            Draft(
                job,
                member,
                _uniforms((*request.stream, number), self._room(request)),
                # Routes are large, so without replay one sample a group feeds the disagreement metric.
                route_rows=[] if self.spec.fields["num_moe_experts"] and (replay or number == 0) else None,
            )
            for member, number in enumerate(request.samples)
        ]

    @torch.no_grad()
    def run(self) -> list[list[Completion]]:
        while True:
            jobs, running = self.scheduler.admit(), self.scheduler.running
            length = self._agree(sum(len(job.request.prompt) for job in jobs) or len(running))
            if length is None:
                break
            if jobs or not running:  # a replica that is done runs padding while its experts serve the others
                self._prefill(jobs, length)
                self.scheduler.prefilled(jobs)
            else:
                self._decode(running, length)
                self.scheduler.decoded(self.cache)
        routes = self.record.finish()
        return [[_completion(draft, routes) for draft in job.drafts] for job in self.jobs]

    def _agree(self, tokens: int) -> int | None:
        """The padded length of the next forward pass, or None where nobody needs one."""
        most, multiple = tokens, self.spec.token_multiple
        if self.spec.experts_span_ranks:
            counted = torch.tensor(tokens, device=self.network.device)
            dist.all_reduce(counted, dist.ReduceOp.MAX)
            most = int(counted)
        length = most if self.spec.needs_equal_lengths else max(tokens, 1)
        return -(-length // multiple) * multiple if most else None

    def _prefill(self, jobs: Sequence[Job], length: int) -> None:
        lengths = [len(job.request.prompt) for job in jobs]
        ends = list(accumulate(lengths))
        tokens = [token for job in jobs for token in job.request.prompt.tolist()]
        positions = [position for count in lengths for position in range(count)]
        attend = self.cache.prefill([job.slot for job in jobs], lengths, length)
        hidden, chosen = self._forward(tokens, positions, length, attend)
        for job, end, count in zip(jobs, ends, lengths, strict=True):
            if any(draft.route_rows is not None for draft in job.drafts):
                first = self.record.keep(chosen, length, range(end - count, end))
                job.route_rows = range(first, first + count)
        if jobs:
            self._extend([job.drafts for job in jobs], hidden, [end - 1 for end in ends])

    def _decode(self, drafts: Sequence[Draft], length: int) -> None:
        readers = [draft.reader for draft in drafts]
        tokens, positions = [draft.tokens[-1] for draft in drafts], [r.prompt_length + r.cached for r in readers]
        hidden, chosen = self._forward(tokens, positions, length, self.cache.decode(readers))
        kept = {row: draft.route_rows for row, draft in enumerate(drafts) if draft.route_rows is not None}
        for place, rows in enumerate(kept.values(), self.record.keep(chosen, length, list(kept))):
            rows.append(place)
        self._extend([[draft] for draft in drafts], hidden, list(range(len(drafts))))

    def _forward(
        self, tokens: list[int], positions: list[int], length: int, attend: Attend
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
        hidden = network.forward(inputs[0], inputs[1], attend, Routing(chosen=chosen))
        if not gpt.post_process:
            dist.send(hidden.contiguous(), self.stages[stage + 1], self.pp_group)
        return hidden, chosen

    def _extend(self, drafts: Sequence[Sequence[Draft]], hidden: Tensor, rows: list[int]) -> None:
        """Give each draft in `drafts[i]` a token from the logits of `rows[i]`."""
        network, width = self.network, max(map(len, drafts))
        drawn = torch.empty(2, len(drafts), width, dtype=torch.float64, device=network.device)
        if network.gpt.post_process:
            uniforms = [[d.uniforms[len(d.tokens)] for d in row] + [0.0] * (width - len(row)) for row in drafts]
            logits = network.logits(network.all_tokens(hidden)[rows], self.sampling.temperature)
            logits = tensor_parallel.gather_from_tensor_model_parallel_region(logits)[:, : self.spec.model.vocab_size]
            drawn[0], drawn[1] = sample(logits, drawn.new_tensor(uniforms), self.sampling)
        if len(self.stages) > 1:
            dist.broadcast(drawn, self.stages[-1], self.pp_group)
        if not drawn[1].isfinite().all():
            raise FloatingPointError("the policy's logits are not finite: its weights are damaged, or it has diverged")
        for row, tokens, logprobs in zip(drafts, *drawn.tolist(), strict=True):
            for draft, token, logprob in zip(row, tokens, logprobs, strict=False):
                draft.tokens.append(int(token))
                draft.logprobs.append(logprob)
                draft.stopped = draft.tokens[-1] in self.spec.stop_tokens or self._says_stop(draft.tokens)
                if self.tell and draft.finished:
                    self.tell((draft.job.number, draft.job.request.samples[draft.member], np.array(draft.tokens)))

    def _says_stop(self, tokens: list[int]) -> bool:
        strings = self.policy["generation"]["stop_strings"]
        if not strings:
            return False
        # A token holds at least a byte, so a string that ends in the newest one lies within this many.
        tail = tokens[-max(len(string.encode()) for string in strings) - 1 :]
        text = self.spec.tokenizer.decode(tail, skip_special_tokens=False)
        return any(string in text for string in strings)


def _uniforms(seed: tuple[int, ...], count: int) -> NDArray[np.float64]:
    # NumPy reads an array as it does the same numbers in a tuple, in a fraction of the time.
    return np.random.default_rng(np.array(seed, np.uint32) if max(seed) < 2**32 else seed).random(count)


def _completion(draft: Draft, routes: Routes | None) -> Completion:
    own = None if routes is None or draft.route_rows is None else routes[[*draft.job.route_rows, *draft.route_rows]]
    return Completion(np.array(draft.tokens, np.int32), np.array(draft.logprobs, np.float32), not draft.stopped, own)
