"""The interface of a loss, and what a loss is given for each microbatch."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from torch import Tensor

from nemo_rl_moe.spec.policy_spec import PolicySpec
from nemo_rl_moe.types import Totals


@dataclass(frozen=True)
class LossTokens:
    """The loss tokens of whole episodes, flattened. Every tensor but `lengths` is [token, ...]."""

    sequence: Tensor
    lengths: Tensor  # [sequence]
    advantages: Tensor
    rollout: Tensor  # the engine's log-probabilities; `old` and `reference` are the trainer's
    old: Tensor | None = None  # None in a step's first optimizer step, where it equals `logp`
    reference: Tensor | None = None
    columns: Mapping[str, Tensor] = field(default_factory=dict)  # the episodes' named columns
    after_update: bool = False  # whether the step has already changed the weights

    def by_sequence(self, values: Tensor) -> Tensor:
        """Sum per-token values over each sequence."""
        return values.new_zeros(len(self.lengths)).index_add(0, self.sequence, values)

    def sequence_sum(self, values: Tensor) -> Tensor:
        """Give each token its sequence's sum."""
        return self.by_sequence(values)[self.sequence]

    def sequence_mean(self, values: Tensor) -> Tensor:
        return self.sequence_sum(values) / self.lengths[self.sequence]


class ChosenLogits(NamedTuple):
    """A few logits for each loss token, and what else is known of its whole distribution."""

    logits: Tensor  # [token, chosen]
    of_token: Tensor  # the logit of the loss token itself
    log_normaliser: Tensor  # a logit less this is a log-probability
    entropy: Tensor


class Outputs(Protocol):
    """The model's outputs at a microbatch's loss tokens, which are computed when asked for.

    Every TP and CP rank gets all tokens' values, so a loss need not know the layout.
    """

    def logprobs(self, with_entropy: bool = False, of_ids: Tensor | None = None) -> Tensor:
        """Return [2, token]: the log-probabilities after top-k and top-p, and unfiltered.

        With `with_entropy`, a third row holds the entropy of the unfiltered distribution. With
        `of_ids`, [token, k], the last k rows hold those tokens' filtered log-probabilities.
        """

    def logits_at(self, ids: Tensor) -> ChosenLogits:
        """Return the logits of `ids`, [token, chosen], after the temperature and unfiltered."""

    def top_logits(self, k: int) -> Tensor:
        """Return [token, 2k] without a gradient: the k highest logits, and then their ids."""

    def values(self) -> Tensor:
        """Return [token]: a scalar head's output at the row that predicts each token, in float32.

        That row has seen what precedes the token, and not the token itself.
        """


# Computes [token, ...] from a forward pass, for `Policy.score`. It must be picklable.
Readout = Callable[[Outputs], Tensor]


def filtered_logprobs(outputs: Outputs) -> Tensor:
    return outputs.logprobs()[0]


def unfiltered_logprobs(outputs: Outputs) -> Tensor:
    return outputs.logprobs()[1]


def head_values(outputs: Outputs) -> Tensor:
    return outputs.values()


class Loss(ABC):
    """An algorithm's loss, which runs on the last pipeline stage."""

    def __init__(self, spec: PolicySpec) -> None:
        self.spec = spec

    @property
    def couples_tokens(self) -> bool:
        """Whether a token's gradient depends on other tokens' outputs, as through a sequence's sum.

        An episode that takes several microbatches then needs an extra forward pass.
        """
        return True

    @abstractmethod
    def __call__(
        self, outputs: Outputs, tokens: LossTokens, totals: Totals
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return a microbatch's share of the step's loss and metrics.

        The shares add up over microbatches and data-parallel ranks, so each divides by `totals`.
        """


def load_loss(spec: PolicySpec) -> Loss:
    """Build the `LOSS` of the module in `losses/` that the algorithm names."""
    return importlib.import_module(f"..losses.{spec.algorithm.loss}", __name__).LOSS(spec)
