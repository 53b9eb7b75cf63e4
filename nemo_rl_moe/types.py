"""The values that flow between the driver and the ranks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from nemo_rl_moe.config.rewards import Reward
from nemo_rl_moe.config.schema.policy import GenerationConfig
from nemo_rl_moe.spec.policy_spec import PolicySpec

Tokens = NDArray[np.int32]
Routes = NDArray[np.integer]  # [token, layer, top-k]: the experts that the rollout chose
Finished = tuple[
    int, int, Tokens
]  # a completion that is done: its request or prompt, its sample's number, its tokens
Listener = Callable[[int, list[Finished]], None]  # gets a rank, and its news


class Ranks(Protocol):
    """The workers of one run."""

    def call(
        self,
        method: str | Callable[..., Any],
        arguments: Sequence[tuple[Any, ...]],
        listen: Listener | None = None,
    ) -> list[Any]:
        """Run a Worker method, or a function of the Worker, on every rank with that rank's arguments.

        While that takes long, `listen` hears some of each rank's `news`. The result must not depend on how much.
        """


class Launcher(Protocol):
    """Where a run's ranks live: in Ray's actors, or in the driver."""

    def start(self, spec: PolicySpec, heed_memory: Callable[[int], None] | None = None) -> Ranks:
        """Build a policy, in place of any earlier one. First `heed_memory` is told the smallest rank's bytes."""

    def call_bare(
        self, function: Callable[..., Any], arguments: Sequence[tuple[Any, ...]]
    ) -> list[Any]:
        """As `Ranks.call`, on one process for each tuple, with no policy built. Any earlier one may be gone."""


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0  # 0 is greedy
    top_k: int | None = None
    top_p: float = 1.0

    @property
    def truncates(self) -> bool:
        return self.top_k is not None or self.top_p < 1


def sampling_of(cfg: GenerationConfig, validation: bool = False) -> Sampling:
    temperature, top_k, top_p = cfg["temperature"], cfg["top_k"], cfg["top_p"]
    if validation:
        temperature, top_k = cfg.get("val_temperature", temperature), cfg.get("val_top_k", top_k)
        top_p = cfg.get("val_top_p", top_p)
    return Sampling(temperature, top_k if top_k and top_k > 0 else None, top_p)


@dataclass(frozen=True)
class Prompt:
    tokens: Tokens
    text: str
    answer: str
    rewards: tuple[Reward, ...]
    place: str  # the file and line, for messages
    question: str  # as the data has it, before any template
    row: Mapping[str, Any]
    source: str = ""  # the label of a validation source


@dataclass(frozen=True)
class Request:
    """Completions of one prompt. Sample `s` draws from the random stream seeded by `(*stream, s)`."""

    prompt: Tokens
    stream: tuple[int, ...]
    samples: range


@dataclass(frozen=True)
class Episode:
    tokens: Tokens  # with the stop token
    logprobs: NDArray[np.float32]
    truncated: bool
    routes: Routes | None = None  # of the prompt and all but the last token


@dataclass(frozen=True)
class Group:
    """One draw of a prompt. Two draws of equal prompts are two groups."""

    prompt: Prompt
    completions: Sequence[Episode]
    texts: Sequence[str]
    rewards: NDArray[np.float64]
    parts: Sequence[
        Mapping[str, float]
    ] = ()  # each completion's rewards by name, before their weights


@dataclass(frozen=True)
class TrainGroup:
    """Completions that continue one prompt, which is computed once for all of them."""

    prompt: Tokens
    completions: Sequence[Episode]
    advantages: Sequence[float]

    @property
    def length(self) -> int:
        """Tokens that enter the model. A completion's last token is only ever a target."""
        return len(self.prompt) + sum(len(completion.tokens) - 1 for completion in self.completions)


@dataclass(frozen=True)
class Microbatch:
    groups: Sequence[TrainGroup]
    length: int  # with padding


@dataclass(frozen=True)
class Totals:
    """Of one optimizer step, over all ranks."""

    sequences: int
    loss_tokens: int
    tokens: int  # that enter the model, counting a shared prompt for each of its completions


@dataclass(frozen=True)
class StepShare:
    """One data-parallel rank's part of an optimizer step. All ranks have as many microbatches."""

    trained: Sequence[Microbatch]
    observed: Sequence[
        Microbatch
    ]  # their gradient is known to be zero, so they only feed the metrics
    totals: Totals


@dataclass(frozen=True)
class Shard:
    """A rank's part of a tensor with a Hugging Face name. NaN marks elements that another rank holds."""

    name: str
    index: tuple[slice, ...]
    values: NDArray[np.float32]


@dataclass(frozen=True)
class StepReport:
    """One rank's account of an optimizer step. `sums` and `expert_load` add up over ranks."""

    sums: dict[str, float]
    expert_load: NDArray[np.float64] | None  # [layer, expert]
    grad_norm: float
    lr: float
    skipped: bool
    gradients: Sequence[Shard] = ()
    peak_bytes: Mapping[str, int] = field(
        default_factory=dict
    )  # of each phase since the report before


class Work(NamedTuple):
    """What the model computed. A backward pass counts as the forward passes that it costs."""

    tokens: float = 0
    scores: float = 0  # pairs of a query and a key
    logits: float = 0  # rows of them
