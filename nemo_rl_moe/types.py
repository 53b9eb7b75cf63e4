"""The values that flow between the driver and the ranks."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nemo_rl_moe.config.interactions import Interaction
from nemo_rl_moe.config.rewards import Reward
from nemo_rl_moe.config.schema.policy import GenerationConfig
from nemo_rl_moe.spec.asynchrony import MaxStaleness

Tokens = NDArray[np.int32]
Routes = NDArray[np.integer]  # [token, layer, top-k]: the experts that the rollout chose
Advantage = float | NDArray[np.float32]  # of an episode, or of each of its tokens
Metrics = dict[str, Any]
Message = dict[str, Any]  # `role` and `content` are texts
# Where ranks find each other: a file, or the first one's address, port and listening socket.
Rendezvous = Path | tuple[str, int, int]

# The columns that an engine may give an episode. Each is [token, rank], with the likeliest first.
SAMPLING_SET = "sampling_set"  # the ids that top-k and top-p kept; then -1, if those are all
TOP_IDS, TOP_LOGPROBS = "sampler_top_ids", "sampler_top_logprobs"


@dataclass(frozen=True)
class RankInfo:
    """A rank's place in a run."""

    rank: int
    rendezvous: Rendezvous
    threads: int
    gpu: int = 0  # among those that the process sees
    address: str = "127.0.0.1"  # of its node
    local_rank: int = 0
    node_gpus: tuple[str, ...] = ()  # the ids of the GPUs of its node's ranks, by local rank


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0  # 0 is greedy
    top_k: int | None = None
    top_p: float = 1.0

    @property
    def truncates(self) -> bool:
        return self.top_k is not None or self.top_p < 1


def sampling_of(cfg: GenerationConfig, validation: bool = False) -> Sampling:
    if validation:
        temperature, top_k, top_p = cfg["val_temperature"], cfg.get("val_top_k"), cfg["val_top_p"]
    else:
        temperature, top_k, top_p = cfg["temperature"], cfg["top_k"], cfg["top_p"]
    return Sampling(temperature, top_k if top_k and top_k > 0 else None, top_p)


@dataclass(frozen=True)
class Prompt:
    """One row of the data, rendered and tokenized, with what is needed to score it."""

    tokens: Tokens  # for an environment, only as far as the text of the last user message
    text: str
    answer: str
    rewards: tuple[Reward, ...]
    place: str  # the file and line, for messages
    question: str  # as the data has it, before any template
    row: Mapping[str, Any]
    source: str = ""  # the label of a validation source
    messages: Sequence[Message] = ()  # as the chat template gets them
    is_chat: bool = False  # in the data
    data_source: str = ""  # the label of any source
    ground_truth: Any = None  # the answer's column, where that is not a text
    tools: Sequence[Mapping[str, Any]] = ()  # their schemas
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)  # the row's own
    interaction: Interaction | None = None
    loss_mask: NDArray[np.bool_] | None = None  # of a whole chat, for supervised training
    failure_score: float | None = None  # the reward of a failed episode; None leaves it unscored
    rejected: "Prompt | None" = None  # a preference pair's other chat, with its own text and tokens

    @property
    def chats(self) -> list["Prompt"]:
        """The row's one chat, or a pair's chosen and rejected one."""
        return [self, self.rejected] if self.rejected else [self]

    @property
    def length(self) -> int:
        """The tokens of its longest chat."""
        return max(len(chat.tokens) for chat in self.chats)

    # Where it was drawn: the epoch, and its index among the rows of the `PromptStream`.
    epoch: int = 0
    index: int = 0


@dataclass(frozen=True)
class DataPosition:
    """How far a run has come through its training prompts."""

    epoch: int = 0
    index: int = 0
    too_long: int = 0  # prompts skipped so far
    empty: int = 0  # likewise, rows of a hub data set that lack a prompt or an answer
    # The rows that sit out, by `PromptStream.row_key`, each with the last epoch of its rest.
    resting: Mapping[str, int] = field(default_factory=dict)
    # The indices of rows that were drawn, and that later ones overtook. They are drawn first.
    untrained: Sequence[int] = ()

    def stored(self) -> dict[str, Any]:
        """The arguments that build it again, as JSON. Empty collections are left out."""
        return {name: each for name, each in vars(self).items() if isinstance(each, int) or each}


@dataclass(frozen=True)
class Request:
    """A request for samples of one prompt. Sample `s` uses the random seed `(*stream, s)`.

    With a `group`, it is one turn of that group's episode `s`, and an engine may keep the episode's
    KV cache until a request `ends` it. Every request also works without that cache.
    """

    prompt: Tokens
    stream: tuple[int, ...]
    samples: range
    max_tokens: int | None = None  # where fewer are wanted than the recipe allows
    group: int | None = None
    history: Tokens = field(default_factory=lambda: np.empty(0, np.int32))  # after the prompt
    ends: range = range(0)
    routes_from: int = 0  # of a turn: the first position whose routes no earlier turn gave
    stop_strings: tuple[str, ...] = ()  # besides the recipe's

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.history)


@dataclass(frozen=True)
class TimeSlice:
    """One period of generation. Unfinished requests continue in the next, with its weights."""

    seconds: float
    sampling: Sampling
    weight_version: int
    staleness: MaxStaleness = field(default_factory=MaxStaleness)
    # The numbers of requests to end at once. Their episodes tell only which tokens were sampled.
    aborted: frozenset[int] = frozenset()

    @property
    def is_endless(self) -> bool:
        return self.seconds == math.inf


class Finished(NamedTuple):
    """A completion that has ended while others go on."""

    request: int  # its number
    sample: int
    tokens: Tokens
    truncated: bool

    @classmethod
    def of(cls, request: int, sample: int, episode: "Episode") -> "Finished":
        return cls(request, sample, episode.tokens, episode.truncated)


@dataclass(frozen=True)
class EngineFault:
    """Why an engine's server process is gone."""

    ENDED: ClassVar[str] = "was ended"  # the summary if the driver stopped the server

    summary: str  # a clause
    details: str


class Branch(NamedTuple):
    """A run of an episode's tokens, up to the next branch. Nothing continues its last token."""

    start: int
    parent: int | None  # the earlier token that it continues; None if it starts a context anew


@dataclass(frozen=True)
class Episode:
    """The tokens that follow a prompt. Every array but `routes` has one entry for each.

    An episode with `branches` is a tree, such as an agent's that retries or rewrites its history.
    It holds its own prompts, as tokens without loss, and does not follow its group's.
    """

    tokens: Tokens  # with the stop token
    loss_mask: NDArray[np.bool_]  # true where the policy sampled the token
    logprobs: NDArray[np.float32]  # under the weights that sampled it
    weight_versions: NDArray[np.int32]  # the training steps that those weights had taken
    truncated: bool
    routes: Routes | None = None  # of the prompt and all tokens but the last of each branch
    # What an algorithm adds for its loss, such as a teacher's logits. Each is [token, ...].
    columns: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    branches: tuple[Branch, ...] = ()

    @classmethod
    def sampled(
        cls,
        tokens: Tokens,
        logprobs: NDArray[np.float32],
        truncated: bool,
        routes: Routes | None = None,
        weight_version: int = 0,
        earlier_versions: Sequence[int] = (),
        columns: Mapping[str, NDArray[Any]] | None = None,
    ) -> "Episode":
        """Build a one-turn episode. `earlier_versions` gives its first tokens' weight versions."""
        loss_mask, weight_versions = _uniform_columns(len(tokens), weight_version)
        if earlier_versions:
            weight_versions = weight_versions.copy()
            weight_versions[: len(earlier_versions)] = earlier_versions
        return cls(tokens, loss_mask, logprobs, weight_versions, truncated, routes, columns or {})

    @classmethod
    def given(cls, tokens: Tokens, has_loss: bool | NDArray[np.bool_]) -> "Episode":
        """Build an episode from tokens that were not sampled, such as a tool's reply."""
        count = len(tokens)
        loss_mask = np.full(count, has_loss, np.bool_)
        return cls(tokens, loss_mask, np.zeros(count, np.float32), np.zeros(count, np.int32), False)

    @classmethod
    def joined(cls, parts: Sequence["Episode"], truncated: bool) -> "Episode":
        """Concatenate turns and the tokens between them. The caller joins their routes."""
        columns = {name: column for part in parts for name, column in part.columns.items()}

        def column_of(part: Episode, name: str) -> NDArray[Any]:
            if name in part.columns:
                return part.columns[name]
            return np.zeros_like(columns[name], shape=(len(part.tokens), *columns[name].shape[1:]))

        return cls(
            tokens=np.concatenate([part.tokens for part in parts]),
            loss_mask=np.concatenate([part.loss_mask for part in parts]),
            logprobs=np.concatenate([part.logprobs for part in parts]),
            weight_versions=np.concatenate([part.weight_versions for part in parts]),
            truncated=truncated,
            columns={n: np.concatenate([column_of(part, n) for part in parts]) for n in columns},
        )

    @classmethod
    def scored_at_its_end(cls, tokens: Tokens) -> "Episode":
        """Append a dummy as the one loss token, so that a head is read at the last of `tokens`."""
        is_the_dummy = np.arange(len(tokens) + 1) == len(tokens)
        return cls.given(np.append(tokens, np.int32(0)), is_the_dummy)

    @property
    def num_loss_tokens(self) -> int:
        return int(np.count_nonzero(self.loss_mask))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle tokens and logprobs as bytes, which is cheaper than Ray's buffer per array."""
        own = [(each.tobytes(), each.dtype) for each in (self.tokens, self.logprobs)]
        others = (self.weight_versions, self.truncated, self.routes, self.columns, self.branches)
        return _unpickled, (*own, self.loss_mask, *others)


def _unpickled(tokens: Any, logprobs: Any, loss_mask: Any, *others: Any) -> Episode:
    tokens, logprobs = (np.frombuffer(*each).copy() for each in (tokens, logprobs))
    return Episode(tokens, loss_mask, logprobs, *others)


@functools.lru_cache(maxsize=256)
def _uniform_columns(length: int, version: int) -> tuple[NDArray[np.bool_], NDArray[np.int32]]:
    """A full mask and constant versions. Episodes share them, so pickle sends each pair once."""
    loss_mask, weight_versions = np.ones(length, np.bool_), np.full(length, version, np.int32)
    loss_mask.flags.writeable = weight_versions.flags.writeable = False
    return loss_mask, weight_versions


@dataclass(frozen=True)
class Transcript:
    """What happened in an episode that had tools or an environment."""

    messages: Sequence[Message]  # after the prompt
    stop_reason: str
    counts: Mapping[str, int]  # of tool calls and of failures, by their metrics' names
    # Each well-formed call that reached a tool: the tool's name, and its error or "".
    tool_runs: Sequence[tuple[str, str]] = ()

    @property
    def turns(self) -> int:
        return sum(message["role"] == "assistant" for message in self.messages)


@dataclass(frozen=True)
class Group:
    """The episodes of one draw of a prompt. Two draws of equal prompts are two groups.

    An episode is unscored where its reward or its environment failed, or where no reward applies
    to it. Its reward is then NaN, and it takes no part in any baseline, loss or mean reward.
    """

    prompt: Prompt
    episodes: Sequence[Episode]
    texts: Sequence[str]  # of each episode's last turn
    rewards: NDArray[np.float64]
    parts: Sequence[Mapping[str, float]] = ()  # each episode's rewards by name, unweighted
    transcripts: Sequence[Transcript] = ()  # in a run with tools or an environment
    unscored: Mapping[int, str] = field(default_factory=dict)  # the reason, by episode

    @property
    def is_scored(self) -> NDArray[np.bool_]:
        return ~np.isnan(self.rewards)


@dataclass(frozen=True)
class Rollout:
    """What one training step learns from."""

    step: int
    groups: tuple[Group, ...]
    generated: tuple[Group, ...]  # with those that dynamic sampling dropped or did not need
    dropped: int  # for equal rewards
    position: DataPosition  # after its prompts: where a run resumes once this step is trained
    reward_failures: Mapping[str, int]  # by kind
    seconds: Mapping[str, float]  # by phase
    started: float = 0.0  # when the loop asked for it, by `time.perf_counter`
    metrics: Mapping[str, float] = field(default_factory=dict)  # of what its sampler has dropped

    @property
    def ages(self) -> NDArray[np.int32]:
        """Each sampled token's staleness: the steps between its weights and those being trained."""
        episodes = [episode for group in self.groups for episode in group.episodes]
        versions = np.concatenate([each.weight_versions[each.loss_mask] for each in episodes])
        return self.step - 1 - versions if len(versions) else np.zeros(1, np.int32)


@dataclass(frozen=True)
class TrainGroup:
    """Episodes and their advantages, after one prompt that is computed once for all of them."""

    prompt: Tokens
    episodes: Sequence[Episode]
    advantages: Sequence[Advantage]
    # Whether the loss compares the episodes, as it does a preference pair. They then stay together
    # in one microbatch, in order.
    is_indivisible: bool = False


@dataclass(frozen=True)
class Microbatch:
    groups: Sequence[TrainGroup]
    length: int  # with padding
    # The episodes' named columns with no tokens in them, for a microbatch that is all padding.
    columns: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    # An episode too large for one microbatch takes several in a row, with nothing else in them.
    # This is the branches that one of them computes.
    part: range | None = None
    is_later_part: bool = False  # here, or on any other data-parallel rank at the same time


@dataclass(frozen=True)
class Totals:
    """The counts that normalise the loss, over all ranks of one optimizer step."""

    sequences: int
    loss_tokens: int
    tokens: int  # that enter the model, counting a shared prefix for each path through it
    paths: int = 1  # the sequences, counting each branch as one
    # For each depth of multi-token prediction: the loss tokens that lie far enough from the start.
    mtp_tokens: tuple[int, ...] = ()


@dataclass(frozen=True)
class StepShare:
    """One data-parallel rank's part of an optimizer step. All ranks have as many microbatches."""

    trained: Sequence[Microbatch]
    observed: Sequence[Microbatch]  # their gradient is known to be zero: they only feed metrics
    totals: Totals


@dataclass(frozen=True)
class Shard:
    """A rank's part of a tensor with a Hugging Face name. NaN marks another rank's elements."""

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
    peak_bytes: Mapping[str, int] = field(default_factory=dict)  # by phase, since the last report


class Work(NamedTuple):
    """What the model computed. A backward pass counts as the forward passes that it costs."""

    tokens: float = 0
    scores: float = 0  # pairs of a query and a key
    logits: float = 0  # rows of logits
