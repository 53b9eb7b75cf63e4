"""An engine that samples from its own copy of the weights: vLLM, or the built-in one apart."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future

from nemo_rl_moe.cluster.engine_group import EngineGroup
from nemo_rl_moe.errors import EngineError
from nemo_rl_moe.rollout.engine import Deal, OnFinished, WeightSource
from nemo_rl_moe.rollout.requests import RequestQueue, short_slice
from nemo_rl_moe.spec.asynchrony import Lookahead
from nemo_rl_moe.types import Episode, Request, Sampling, TimeSlice, Tokens, TrainGroup

_PROBE_SAMPLES, _PROBE_TOKENS = 8, 16

# Gets a group from each lane, and raises where the policy gives its tokens other probabilities.
Verify = Callable[[Sequence[TrainGroup]], None]


class DetachedEngine:
    def __init__(
        self, group: EngineGroup, verify: Verify, allow_restart: Callable[[EngineError], None]
    ) -> None:
        """`allow_restart` raises where no more are allowed."""
        self.group = group
        self.verify = verify
        self.allow_restart = allow_restart
        self.weight_version = 0
        self.is_verified = False
        self.lanes = group.lanes
        self.queue, self.sampling = RequestQueue(self.lanes), Sampling()
        group.start()  # what fails here would fail again, so it is not restarted

    def update_weights(self, policy: WeightSource) -> None:
        self.weight_version = policy.version
        try:
            self.group.update_weights()
        except EngineError as error:
            self.replace_failed(error)

    def generate(
        self,
        prompts: Sequence[Tokens],
        streams: Sequence[tuple[int, ...]],
        count: int,
        sampling: Sampling,
        on_finished: OnFinished | None = None,
    ) -> list[list[Episode]]:
        deal = Deal(prompts, streams, count, self.group.lanes)
        answers: dict[int, list[list[Episode]]] = {}
        while len(answers) < self.group.lanes:
            self.ensure_verified(min(prompts, key=len))
            try:
                left = [[] if lane in answers else own for lane, own in enumerate(deal.by_lane)]
                report = deal.renumbering(on_finished)
                answers = {
                    **self.group.generate(left, sampling, self.weight_version, report),
                    **answers,
                }
                if len(answers) < self.group.lanes:
                    self.group.raise_any_fault()
            except EngineError as error:
                self.replace_failed(error)
        return deal.groups(answers)

    def send(self, lane: int, sampling: Sampling, request: Request) -> Future[list[Episode]]:
        self.sampling = sampling
        return self.queue.add(lane, request)

    def work(self) -> bool:
        if not self.queue:
            return False
        if not self.is_verified:
            prompts = (ticket.request.prompt for ticket in self.queue.tickets.values())
            self.ensure_verified(min(prompts, key=len))
            self.queue.send_again()
        seconds = short_slice(self.group.spec)
        piece = TimeSlice(seconds, self.sampling, self.weight_version, Lookahead())
        try:
            self.queue.deliver(self.group.advance(self.queue.take_unsent(), piece))
            self.group.raise_any_fault()
        except EngineError as error:
            self.replace_failed(error)
        return True

    def ensure_verified(self, prompt: Tokens) -> None:
        """Check an engine that has been started since. It then has no request under way."""
        while not self.is_verified:
            try:
                self._verify(prompt)
            except EngineError as error:
                self.replace_failed(error)

    def replace_failed(self, error: EngineError) -> None:
        while True:
            self.allow_restart(error)
            self.is_verified = False
            try:
                self.group.start()
                return self.group.update_weights()
            except EngineError as again:
                error = again

    def _verify(self, prompt: Tokens) -> None:
        """Hold a few short completions from every lane to the policy's log-probabilities."""
        lanes = range(self.group.lanes)
        requests = [[Request(prompt, (n,), range(_PROBE_SAMPLES), _PROBE_TOKENS)] for n in lanes]
        answers = self.group.generate(requests, Sampling(), self.weight_version)
        self.group.raise_any_fault()
        self.verify([TrainGroup(prompt, answers[n][0], [1.0] * _PROBE_SAMPLES) for n in lanes])
        self.is_verified = True
