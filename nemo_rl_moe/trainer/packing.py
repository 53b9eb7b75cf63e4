"""Share an optimizer step's episodes among data-parallel ranks, and pack their microbatches."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nemo_rl_moe.spec.batching import microbatch_tokens, shares_prompts
from nemo_rl_moe.spec.policy_spec import PolicySpec
from nemo_rl_moe.types import Microbatch, StepShare, Totals, TrainGroup

_Unit = list[TrainGroup]  # groups that must go into one microbatch


def share_step(groups: Sequence[TrainGroup], spec: PolicySpec) -> list[StepShare]:
    """Split an optimizer step into packed microbatches, one share per data-parallel rank."""
    episodes = [episode for group in groups for episode in group.episodes]
    prompt_tokens = sum(len(group.prompt) * len(group.episodes) for group in groups)
    totals = Totals(
        sequences=max(len(episodes), 1),
        loss_tokens=max(sum(episode.num_loss_tokens for episode in episodes), 1),
        tokens=max(prompt_tokens + sum(len(episode.tokens) - 1 for episode in episodes), 1),
    )
    trained, observed = list(groups), []
    if spec.loss_needs_an_advantage:
        parts = [part for group in groups for part in _split_off_zeros(group)]
        trained = [part for part in parts if has_advantage(part)]
        observed = [part for part in parts if not has_advantage(part)]
    columns = {name: column[:0] for e in episodes[:1] for name, column in e.columns.items()}
    shares = zip(
        pack(trained, spec, columns, at_least=1),
        pack(observed, spec, columns, at_least=0),
        strict=True,
    )
    return [StepShare(first, second, totals) for first, second in shares]


def has_advantage(group: TrainGroup) -> bool:
    return any(map(np.any, group.advantages))


def part_of(group: TrainGroup, start: int, stop: int) -> TrainGroup:
    return replace(
        group, episodes=group.episodes[start:stop], advantages=group.advantages[start:stop]
    )


def chosen_of(group: TrainGroup, kept: Sequence[bool]) -> TrainGroup:
    return replace(
        group,
        episodes=list(compress(group.episodes, kept)),
        advantages=list(compress(group.advantages, kept)),
    )


def _split_off_zeros(group: TrainGroup) -> list[TrainGroup]:
    """Split off the episodes whose advantage is 0, if that saves work.

    Skipping their backward pass must save more tokens than a second copy of the prompt costs.
    """
    zeros = chosen_of(group, [not np.any(advantage) for advantage in group.advantages])
    others = chosen_of(group, [bool(np.any(advantage)) for advantage in group.advantages])
    if others.episodes and not group.is_indivisible and zeros.length > 2 * len(group.prompt):
        return [others, zeros]
    return [group]


class _Budget:
    """A microbatch's size limit: in tokens with sequence packing, and in sequences without."""

    def __init__(self, spec: PolicySpec) -> None:
        policy = spec.settings["policy"]
        self.by_tokens = policy["sequence_packing"]["enabled"]
        self.limit = policy["train_micro_batch_size"]
        if self.by_tokens:
            self.limit = microbatch_tokens(spec.settings)

    def cost(self, unit: _Unit) -> int:
        return _length(unit) if self.by_tokens else sum(len(group.episodes) for group in unit)

    def cut(self, group: TrainGroup) -> Iterator[TrainGroup]:
        """Cut a group into runs of episodes that fit. Each run repeats the prompt."""
        prompt_cost = len(group.prompt) if self.by_tokens else 0
        start, used = 0, prompt_cost
        for index, episode in enumerate(group.episodes):
            cost = len(episode.tokens) - 1 if self.by_tokens else 1
            if used + cost > self.limit and index > start:
                yield part_of(group, start, index)
                start, used = index, prompt_cost
            used += cost
        yield part_of(group, start, len(group.episodes))

    def first_fit(self, units: Sequence[_Unit]) -> list[list[TrainGroup]]:
        bins: list[list[TrainGroup]] = []
        room: list[int] = []
        for unit in units:
            cost = self.cost(unit)
            index = next((index for index, free in enumerate(room) if cost <= free), len(bins))
            if index == len(bins):
                bins.append([])
                room.append(self.limit)
            bins[index] += unit
            room[index] -= cost
        return bins


def pack(
    groups: Sequence[TrainGroup],
    spec: PolicySpec,
    columns: Mapping[str, NDArray[Any]],
    at_least: int,
) -> list[list[Microbatch]]:
    """Pack the groups into equally many microbatches for each data-parallel rank."""
    budget, ranks = _Budget(spec), spec.layout.dp
    shares_prompt = shares_prompts(spec.settings, spec.fields)
    units = [unit for group in groups for unit in _units(group, budget, shares_prompt)]
    packed = [budget.first_fit(share) for share in _balance(units, ranks)]
    # Ranks run their collectives together, so one with fewer microbatches runs padding.
    count = max(at_least, *map(len, packed))
    packed = [bins + [[]] * (count - len(bins)) for bins in packed]
    lengths = [list(map(_length, bins)) for bins in packed]
    if spec.needs_equal_lengths:
        lengths = [list(map(max, zip(*lengths, strict=True)))] * ranks
    multiple = spec.token_multiple * (2 * spec.layout.cp if spec.layout.cp > 1 else 1)
    return [
        [
            Microbatch(own, -(-max(length, 1) // multiple) * multiple, columns)
            for own, length in zip(*rank, strict=True)
        ]
        for rank in zip(packed, lengths, strict=True)
    ]


def _units(group: TrainGroup, budget: _Budget, shares_prompt: bool) -> list[_Unit]:
    if shares_prompt:
        parts = [group] if group.is_indivisible else list(budget.cut(group))
    else:
        parts = [part_of(group, i, i + 1) for i in range(len(group.episodes))]
    return [parts] if group.is_indivisible else [[part] for part in parts]


def _length(groups: Sequence[TrainGroup]) -> int:
    return sum(group.length for group in groups)


def _balance(units: list[_Unit], ranks: int) -> list[list[_Unit]]:
    """Assign the units, longest first, each to the rank with the fewest tokens.

    A unit is halved only where a rank would stand idle.
    """
    units = sorted(units, key=_length, reverse=True)
    while len(units) < ranks:
        divisible = [
            index
            for index, (first, *_) in enumerate(units)
            if len(first.episodes) > 1 and not first.is_indivisible
        ]
        if not divisible:
            break
        (group,) = units.pop(divisible[0])
        count = len(group.episodes)
        units += [[part_of(group, 0, count // 2)], [part_of(group, count // 2, count)]]
        units.sort(key=_length, reverse=True)
    shares: list[list[_Unit]] = [[] for _ in range(ranks)]
    tokens = [0] * ranks
    for unit in units:
        rank = tokens.index(min(tokens))
        shares[rank].append(unit)
        tokens[rank] += _length(unit)
    return shares
