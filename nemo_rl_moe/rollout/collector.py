"""Turn prompts into scored groups: generate, and score each episode as soon as it ends."""

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product

import numpy as np

from nemo_rl_moe.chat.completions import CompletionDecoder
from nemo_rl_moe.config.loading import LoadedRecipe
from nemo_rl_moe.config.rewards import has_rewards
from nemo_rl_moe.errors import RunError
from nemo_rl_moe.metrics.trace import Trace, Track, add_span, span
from nemo_rl_moe.rewards.calls import Sample
from nemo_rl_moe.rewards.penalties import Penalties
from nemo_rl_moe.rewards.scorer import Pending, Scorer
from nemo_rl_moe.rewards.totals import Verdicts, total
from nemo_rl_moe.rollout.conversations import Conversations, Played, why_broken
from nemo_rl_moe.rollout.engine import Engine
from nemo_rl_moe.types import Episode, Finished, Group, Prompt, Request, sampling_of


class BusyClock:
    """Measures the time during which any call runs, and divides it among overlapping calls."""

    def __init__(self, now: Callable[[], float] = time.perf_counter) -> None:
        self.now = now
        self.lock = threading.Lock()
        self.calls = 0  # under way
        self.read_at = now()
        self.total = 0.0
        self.per_call = 0.0  # each second, divided among the calls that were under way in it

    @contextlib.contextmanager
    def call(self, charge: Callable[[float], None]) -> Iterator[None]:
        """Time the block, and pass its share of the seconds to `charge`. Shares sum to `busy`."""
        before = self._advance(+1)
        try:
            yield
        finally:
            charge(self._advance(-1) - before)

    def busy(self) -> float:
        """The seconds so far in which at least one call was under way."""
        self._advance(0)
        return self.total

    def _advance(self, calls: int) -> float:
        with self.lock:
            now = self.now()
            if self.calls:
                self.total += now - self.read_at
                self.per_call += (now - self.read_at) / self.calls
            self.read_at, self.calls = now, self.calls + calls
            return self.per_call


SampleId = tuple[int, int]  # the prompt's number, and the sample's


@dataclass
class Tally:
    """The time spent on one rollout, and its reward failures."""

    generation_seconds: float = 0.0
    reward_seconds: float = 0.0  # after the last completion had ended
    reward_failures: Counter[str] = field(default_factory=Counter)  # by kind

    def add_generation(self, seconds: float) -> None:
        self.generation_seconds += seconds

    def all_failed(self, error: RunError) -> None:
        """A reward, an environment or an agent has failed in every episode of a call."""
        raise error


class Collector:
    """Generates and scores groups of episodes. It is thread-safe if its engine is."""

    def __init__(
        self,
        recipe: LoadedRecipe,
        engine: Engine,
        decoder: CompletionDecoder,
        scorer: Scorer,
        penalties: Penalties,
        conversations: Conversations | None = None,
    ) -> None:
        """`conversations` plays every episode of a run that has several turns in any source."""
        self.settings, self.algorithm = recipe.settings, recipe.algorithm
        self.engine = engine
        self.decoder = decoder
        self.scorer, self.penalties = scorer, penalties
        self.conversations = conversations
        self.has_rewards = has_rewards(recipe)
        self.clock = BusyClock()

    def validation_groups(self, prompts: Sequence[Prompt], step: int) -> list[Group]:
        size = self.algorithm.val_rows_at_once or len(prompts)
        groups: list[Group] = []
        for first in range(0, len(prompts), size):
            groups += self.groups(prompts[first : first + size], step, first, Tally(), True)
        return groups

    def groups(
        self,
        prompts: Sequence[Prompt],
        step: int,
        first: int,
        tally: Tally,
        validation: bool = False,
    ) -> list[Group]:
        """Generate and score one group per prompt. `first` counts the step's earlier groups."""
        config = self.algorithm
        count = config.val_sequences_per_row if validation else config.sequences_per_row
        requests = [
            Request(prompt.tokens, (config.seed, int(validation), step, number), range(count))
            for number, prompt in enumerate(prompts, first)
        ]
        sampling = sampling_of(self.settings["policy"]["generation"], validation)

        scoring = _Scoring(prompts, requests, step, self.decoder, self.scorer)
        played: Sequence[Sequence[Played]] = [() for _ in prompts]
        with self.clock.call(tally.add_generation), span("generation"):
            if self.conversations:
                played = self.conversations.play(
                    self.engine, prompts, requests, sampling, scoring.begin_conversation
                )
                if error := why_broken([each for group in played for each in group]):
                    tally.all_failed(error)
                episodes = [[each.episode for each in group] for group in played]
            else:
                episodes = self.engine.generate(requests, sampling, scoring.begin)
        generated = time.perf_counter()

        if not self.conversations:
            scoring.begin_the_rest(episodes)
        with span("reward_calculation"):
            verdicts = scoring.finish(tally)
        tally.reward_seconds += time.perf_counter() - generated
        tally.reward_failures.update(
            verdict.failure
            for own in verdicts.values()
            for verdict in own.values()
            if verdict.failure
        )
        groups = [
            _group(
                prompts[p],
                [scoring.samples[p, s] for s in range(count)],
                episodes[p],
                [verdicts[p, s] for s in range(count)],
                played[p],
            )
            for p in range(len(prompts))
        ]
        if not self.has_rewards:  # no reward has failed, so every episode trains
            return [replace(group, rewards=np.zeros(count), unscored={}) for group in groups]
        return list(map(self.penalties.on_rewards, groups))


def _group(
    prompt: Prompt,
    samples: Sequence[Sample],
    episodes: Sequence[Episode],
    verdicts: Sequence[Verdicts],
    played: Sequence[Played],
) -> Group:
    totals = [
        played[index].total(own) if played else total(own, prompt.failure_score)
        for index, own in enumerate(verdicts)
    ]
    return Group(
        prompt,
        episodes,
        texts=[each.text for each in samples],
        rewards=np.array([each.reward for each in totals], float),
        parts=[each.parts for each in totals],
        transcripts=[each.transcript for each in played],
        unscored={index: each.unscored for index, each in enumerate(totals) if each.unscored},
    )


class _Scoring:
    """The episodes of one call to the engine that have been handed to the scorer."""

    def __init__(
        self,
        prompts: Sequence[Prompt],
        requests: Sequence[Request],
        step: int,
        decoder: CompletionDecoder,
        scorer: Scorer,
    ) -> None:
        self.prompts, self.requests, self.step = prompts, requests, step
        self.count, self.started = len(requests[0].samples), time.time_ns()
        self.decoder = decoder
        self.scorer = scorer
        self.samples: dict[SampleId, Sample] = {}
        self.pending: dict[SampleId, Pending] = {}

    def begin(self, finished: Sequence[Finished]) -> None:
        """Start scoring the completions that are new, or that changed after a replica failed."""

        def is_new(each: Finished) -> bool:
            known = self.samples.get((each.request, each.sample))
            return known is None or not np.array_equal(known.tokens, each.tokens)

        new = list(filter(is_new, finished))
        texts = self.decoder.decode([each.tokens for each in new])
        self._begin(
            {
                (p, s): Sample(self.prompts[p], text, tokens, truncated, self.step)
                for (p, s, tokens, truncated), text in zip(new, texts, strict=True)
            }
        )

    def begin_conversation(self, p: int, s: int, played: Played) -> None:
        self._begin({(p, s): played.sample(self.step)})

    def _begin(self, new: Mapping[SampleId, Sample]) -> None:
        for p, s in new if Trace.recording else ():
            add_span("episode", self.started, Track.of_episode(self.requests[p].stream, s))
        self.samples |= new
        self.pending |= {key: self.scorer.begin(sample) for key, sample in new.items()}
        for p in dict.fromkeys(p for p, _ in new):
            keys = [(p, s) for s in range(self.count)]
            if not all(key in self.samples for key in keys):
                continue
            if keys := [key for key in keys if self.samples[key].prompt.rewards]:
                of_the_group = self.scorer.begin_group([self.samples[key] for key in keys])
                for key, pending in zip(keys, of_the_group, strict=True):
                    self.pending[key] |= pending

    def begin_the_rest(self, episodes: Sequence[Sequence[Episode]]) -> None:
        """Start scoring the completions that the engine did not report early."""
        keys = product(range(len(self.prompts)), range(self.count))
        self.begin([Finished.of(p, s, episodes[p][s]) for p, s in keys])

    def finish(self, tally: Tally) -> dict[SampleId, Verdicts]:
        """Wait for all scores."""
        keys = sorted(self.samples)
        samples, pending = [self.samples[k] for k in keys], [self.pending[k] for k in keys]
        verdicts = self.scorer.accept(samples, pending, tally.all_failed)
        return dict(zip(keys, verdicts, strict=True))
