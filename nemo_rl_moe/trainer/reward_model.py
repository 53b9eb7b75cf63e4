"""Use a sequence classifier as a reward. It reads an episode as a chat, with its own tokenizer."""

import threading
from collections import defaultdict
from collections.abc import Sequence

from nemo_rl_moe.algorithms.loss import head_values
from nemo_rl_moe.chat.template import Chat
from nemo_rl_moe.cluster.workers import WorkerGroup
from nemo_rl_moe.data.pairs import shared_length
from nemo_rl_moe.errors import InputError
from nemo_rl_moe.rewards.calls import Sample
from nemo_rl_moe.rewards.results import Score
from nemo_rl_moe.rewards.totals import Verdict
from nemo_rl_moe.trainer.chat_setup import open_chat_format
from nemo_rl_moe.trainer.roles import PreparedRole
from nemo_rl_moe.trainer.scoring import score
from nemo_rl_moe.types import Episode, Sampling, Tokens, TrainGroup

_LENGTH_KEY = "policy.max_total_sequence_length"


class RewardModel:
    """The driver's side of the reward model. Any thread may use it, if it has ranks of its own."""

    def __init__(self, role: PreparedRole) -> None:
        resolved = role.resolved
        assert resolved.source is not None
        self.chat_format = open_chat_format(resolved, role.files.folder, role.files.source)
        self.chat_format.prove()
        self.padding = resolved.source.config.get("pad_token_id")
        self.longest, self.recipe = resolved.get(_LENGTH_KEY), resolved.as_role
        self.lock = threading.Lock()  # the ranks must all get their calls in one order

    def verdicts(self, workers: WorkerGroup, samples: Sequence[Sample]) -> list[Verdict]:
        """Score the episodes. One that is too long, or that the template refuses, has failed."""
        verdicts: dict[int, Verdict] = {}
        # Each episode's tokens by its index, for those that have the same row and first token.
        alike: dict[tuple[str, int], dict[int, Tokens]] = defaultdict(dict)
        with self.lock:
            for index, sample in enumerate(samples):
                try:
                    tokens = self._tokens_of(sample)
                    alike[sample.prompt.place, tokens[0]][index] = tokens
                except InputError as error:
                    reason = self.recipe.reworded(str(error)).removeprefix(
                        f"{sample.prompt.place}: "
                    )
                    verdicts[index] = Verdict(Score(None), "error", reason.rstrip("."))
            groups = [_with_shared_prefix(list(each.values())) for each in alike.values()]
            values = score(workers, groups, head_values, Sampling())
        for indices, columns in zip(alike.values(), values, strict=True):
            for index, column in zip(indices, columns, strict=True):
                verdicts[index] = Verdict(Score(float(column[-1])))
        return [verdicts[index] for index in range(len(samples))]

    def _tokens_of(self, sample: Sample) -> Tokens:
        before, (first, *later) = list(sample.prompt.messages), sample.messages
        if before[-1]["role"] == first["role"] == "assistant":  # the data began that turn
            first = first | {"content": before.pop()["content"] + first["content"]}
        chat = Chat([*before, first, *later], sample.prompt.tools, place=sample.prompt.place)
        _, tokens = self.chat_format.encode_for_scoring(chat, self.padding)
        if len(tokens) > self.longest:
            limit = f"{_LENGTH_KEY} = {self.longest:,}"
            raise InputError(f"the episode has {len(tokens):,} of its tokens, past {limit}")
        return tokens


def _with_shared_prefix(chats: Sequence[Tokens]) -> TrainGroup:
    shared = min(shared_length(chats[0], each) for each in chats)
    episodes = [Episode.scored_at_its_end(each[shared:]) for each in chats]
    return TrainGroup(chats[0][:shared], episodes, [0.0] * len(chats))
