"""The sampler's likeliest tokens at each step, which an engine records if the loss needs them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nemo_rl_moe.spec.policy_spec import PolicySpec
from nemo_rl_moe.types import SAMPLING_SET, TOP_IDS, TOP_LOGPROBS, sampling_of

_TIES = 7  # top-k also keeps the tokens that tie with the k-th, as 16-bit logits often do


@dataclass(frozen=True)
class TopTokens:
    """How many tokens are recorded for sampling replay, and how many for score centering."""

    for_replay: int
    for_centering: int

    @classmethod
    def of(cls, spec: PolicySpec) -> "TopTokens":
        sampling = sampling_of(spec.settings["policy"]["generation"])
        loss = spec.settings["loss_fn"]
        for_replay = 0
        if loss["sampling_replay"] and sampling.truncates:
            largest = loss["sampling_replay_max_tokens"]
            if sampling.top_k:
                largest = min(largest, sampling.top_k + _TIES)
            for_replay = largest + 1  # one token that is outside the set shows it to be whole
        for_centering = loss["num_sampler_logprobs"] if loss["score_centering"] else 0
        return cls(*(min(each, spec.model.vocab_size) for each in (for_replay, for_centering)))

    @property
    def count(self) -> int:
        return max(self.for_replay, self.for_centering)

    def columns(self, top: NDArray[np.float32]) -> dict[str, NDArray[Any]]:
        """Make an episode's columns from [token, 2, count]: ids and log-probabilities, best first.

        A log-probability is minus infinity where top-k or top-p removed the token.
        """
        ids, logprobs = top[:, 0].astype(np.int32), top[:, 1]
        columns: dict[str, NDArray[Any]] = {}
        if width := self.for_replay:
            columns[SAMPLING_SET] = np.where(logprobs[:, :width] > -np.inf, ids[:, :width], -1)
        if width := self.for_centering:
            columns |= {TOP_IDS: ids[:, :width].copy(), TOP_LOGPROBS: logprobs[:, :width].copy()}
        return columns
