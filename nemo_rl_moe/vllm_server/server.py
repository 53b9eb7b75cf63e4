"""What a rank can ask of its vLLM process."""

import io
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from vllm import SamplingParams
from vllm.inputs import tokens_input
from vllm.sampling_params import RequestOutputKind

from nemo_rl_moe.vllm_server import adapter
from nemo_rl_moe.vllm_server.layers import LayerRecorder
from nemo_rl_moe.vllm_server.protocol import Completion, Sample
from nemo_rl_moe.vllm_server.startup import build_engine
from nemo_rl_moe.vllm_server.stepping import Stepper

if TYPE_CHECKING:
    from nemo_rl_moe.vllm_server.routes import RouteRecorder

_REPORT_SECONDS = 0.2


@dataclass
class _UnderWay:
    sample: Sample
    request: str  # vLLM's own name for it
    earlier_versions: list[int] = field(default_factory=list)


class Server:
    """One rank of vLLM. Its public methods are the calls that `protocol.serve` accepts."""

    def __init__(self, report: Callable[[Any], None]) -> None:
        self.report = report
        self.recorder: RouteRecorder | None = None
        self.under_way: dict[str, _UnderWay] = {}
        self.weight_version = self.updates = 0

    def start(
        self, arguments: dict[str, Any], rendezvous: str | tuple[str, int, int], record_routes: bool
    ) -> None:
        self.engine = build_engine(arguments, rendezvous)
        self.stepper = Stepper(self.engine)
        self.worker = self.engine.model_executor.driver_worker
        self.lora = adapter.REQUEST if arguments.get("enable_lora") else None
        if record_routes:  # on a CPU only
            from nemo_rl_moe.vllm_server.routes import RouteRecorder

            self.recorder = RouteRecorder(self.engine)

    def ping(self) -> None:
        """Show that the process answers."""

    def generate(
        self, samples: list[Sample], sampling: dict[str, Any], is_leader: bool, weight_version: int
    ) -> None:
        """Abort any requests under way, and generate these samples to their end."""
        if self.under_way:
            self.engine.abort_request(list(self.under_way))
            self.under_way.clear()
            if self.recorder:
                self.recorder.rows.clear()
        self.advance(samples, sampling, is_leader, weight_version)

    def advance(
        self,
        samples: list[Sample],
        sampling: dict[str, Any],
        is_leader: bool,
        weight_version: int,
        seconds: float = math.inf,
        recompute_kv_cache: bool = False,
    ) -> None:
        """Add the samples, and generate for `seconds`. Only the leader reports completions."""
        if weight_version != self.weight_version:
            if recompute_kv_cache:
                self._forget_kv_cache()
            self._mark_tokens_so_far()
            self.weight_version = weight_version
        for sample in samples:
            # The salt keeps a new request from a prefix that older weights cached.
            prompt = tokens_input(sample.prompt, cache_salt=str(self.updates))
            request = self.engine.add_request(
                str(sample.id), prompt, _parameters(sample, sampling), lora_request=self.lora
            )
            self.under_way[str(sample.id)] = _UnderWay(sample, request)

        finished: list[Completion] = []
        reported = time.monotonic()
        for outputs in self.stepper.run(seconds):
            for output in outputs:
                ended, (sampled,) = self.under_way.pop(output.request_id), output.outputs
                if self.recorder:
                    computed = len(ended.sample.prompt) + len(sampled.token_ids) - 1
                    sampled.routed_experts = self.recorder.pop(ended.request, computed)
                if is_leader:
                    finished.append(_completion(ended, sampled))
            if time.monotonic() - reported > _REPORT_SECONDS:
                self.report(finished)
                finished, reported = [], time.monotonic()
        self.report(finished)

    def abort(self, numbers: list[int]) -> None:
        """Drop the samples of these requests, and report only the tokens that each had."""
        names = [name for name, each in self.under_way.items() if each.sample.id[0] in numbers]
        requests, dropped = self.stepper.core.scheduler.requests, []
        for each in map(self.under_way.pop, names):
            tokens = list(requests[each.request].output_token_ids)
            dropped.append(Completion(each.sample.id, tokens, [], False, None, [], b""))
            if self.recorder:
                self.recorder.rows.pop(each.request, None)
        self.engine.abort_request(names)
        self.report(dropped)

    def _mark_tokens_so_far(self) -> None:
        """Note that the outgoing weights sampled each token that has no version yet."""
        requests = self.stepper.core.scheduler.requests
        for each in self.under_way.values():
            unmarked = requests[each.request].num_output_tokens - len(each.earlier_versions)
            each.earlier_versions += [self.weight_version] * unmarked

    def record_layers(self) -> None:
        """Record each layer's output from now on. The cache is emptied, so no token is skipped."""
        self._forget_kv_cache()
        self.layers = LayerRecorder(self.worker.model_runner.get_model())

    def report_layers(self, rows: slice) -> None:
        self.report(self.layers.finish(rows))

    def sleep(self, keeps_weights: bool) -> None:
        """Drop the KV cache, and either move the weights to the host or drop them too.

        Vectors and scalars are always kept, as an update does not write some, or their padding.
        """
        parameters = () if keeps_weights else self.worker.model_runner.get_model().parameters()
        self.kept = [(p.data, p.data.to("cpu", copy=True)) for p in parameters if p.dim() < 2]
        self.engine.sleep(level=1 if keeps_weights else 2)

    def wake(self, tag: str) -> None:
        self.engine.wake_up([tag])
        while tag == "weights" and self.kept:
            torch.Tensor.copy_(*self.kept.pop())

    def begin_update(self, update: dict[str, Any]) -> None:
        self.of_drafter, self.loads_drafter = set(update["of_drafter"]), False
        self.engine.collective_rpc("init_weight_transfer_engine", args=(update,))
        self.engine.collective_rpc("start_weight_update")

    def load_bucket(self, entries: list[Any]) -> None:
        """Load the entries. The drafter's come after all others, in a session of their own."""
        for is_the_drafters, run in groupby(entries, lambda entry: entry[0] in self.of_drafter):
            if is_the_drafters and not self.loads_drafter:
                self.loads_drafter = True
                self.engine.collective_rpc("finish_weight_update")
                self.engine.collective_rpc("start_draft_weight_update")
            self.engine.collective_rpc("update_weights", args=({"entries": list(run)},))

    def finish_update(self) -> None:
        self.engine.collective_rpc("finish_weight_update")
        receiver = self.worker.weight_transfer_engine
        if receiver.recorder:
            self.report(receiver.recorder.boxes)
        elif self.lora:  # only now, as the end of an update drops every adapter
            adapter.install(self.worker.model_runner, receiver.factors)
        self.updates += 1
        if not self.under_way:
            self._forget_kv_cache()
        torch.cuda.empty_cache()  # the layers' temporary copies, before the KV cache wakes

    def _forget_kv_cache(self) -> None:
        """Reset the prefix cache. Requests under way are pre-empted, and so computed again."""
        if not self.engine.reset_prefix_cache(reset_running_requests=bool(self.under_way)):
            raise RuntimeError("vLLM kept its prefix cache, which the old weights computed")


def _parameters(sample: Sample, sampling: dict[str, Any]) -> Any:
    return SamplingParams(
        **sampling,
        seed=sample.seed,
        max_tokens=sample.max_tokens,
        stop=list(sample.stop_strings),
        detokenize=bool(sample.stop_strings),
        flat_logprobs=True,
        ignore_eos=True,  # the recipe's end tokens are among the stop tokens
        output_kind=RequestOutputKind.FINAL_ONLY,
    )


def _completion(ended: _UnderWay, sampled: Any) -> Completion:
    if sampled.finish_reason not in ("stop", "length"):
        raise RuntimeError(f"vLLM ended a completion with the reason {sampled.finish_reason}")
    routes = None
    if sampled.routed_experts is not None:
        np.save(file := io.BytesIO(), sampled.routed_experts)
        routes = file.getvalue()
    # A position has the sampled token, and then the likeliest ones.
    tokens, flat = list(sampled.token_ids), sampled.logprobs
    both = np.array([flat.token_ids[:], flat.logprobs[:]], np.float32).reshape(2, len(tokens), -1)
    logprobs, top = both[1, :, 0].tolist(), both[:, :, 1:].swapaxes(0, 1).tobytes()
    stopped = sampled.finish_reason == "stop"
    return Completion(
        ended.sample.id, tokens, logprobs, stopped, routes, ended.earlier_versions, top
    )
