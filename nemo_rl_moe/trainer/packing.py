"""Share an optimizer step's episodes among data-parallel ranks, and pack their microbatches."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nemo_rl_moe.algorithms.prefix_tree import GroupRows
from nemo_rl_moe.spec.batching import KEYS_PER_TOKEN, microbatch_tokens, shares_prompts
from nemo_rl_moe.spec.policy_spec import PolicySpec
from nemo_rl_moe.types import Episode, Microbatch, StepShare, Tokens, Totals, TrainGroup


def share_step(groups: Sequence[TrainGroup], spec: PolicySpec) -> list[StepShare]:
    """Split an optimizer step into packed microbatches, one share per data-parallel rank."""
    episodes = [episode for group in groups for episode in group.episodes]
    totals = Totals(
        sequences=max(len(episodes), 1),
        loss_tokens=max(sum(episode.num_loss_tokens for episode in episodes), 1),
        tokens=max(sum(GroupRows.of(group).separate_length for group in groups), 1),
        paths=max(sum(len(episode.branches) or 1 for episode in episodes), 1),
        mtp_tokens=_mtp_tokens(groups, spec.fields.mtp.num_layers),
    )
    trained, observed = list(groups), []
    if spec.loss_needs_an_advantage:
        parts = [part for group in groups for part in _split_off_zeros(group)]
        trained = [part for part in parts if has_advantage(part)]
        observed = [part for part in parts if not has_advantage(part)]
    columns = empty_columns(groups)
    shares = zip(
        pack(trained, spec, columns, at_least=1),
        pack(observed, spec, columns, at_least=0),
        strict=True,
    )
    return [StepShare(first, second, totals) for first, second in shares]


def _mtp_tokens(groups: Sequence[TrainGroup], depths: int) -> tuple[int, ...]:
    """For each depth, count the loss tokens whose predicting row has that many rows before it."""
    counts = np.zeros(depths, np.int64)
    for group in groups if depths else ():
        for path in GroupRows.of(group).paths:
            positions = sum(map(len, path.rows)) - len(path.own) + path.with_loss
            counts += (positions[:, None] > np.arange(depths)).sum(axis=0)
    return tuple(counts.clip(min=1).tolist())


def empty_columns(groups: Sequence[TrainGroup]) -> dict[str, NDArray[Any]]:
    """The named columns, with no tokens in them. Every episode that has loss has the same ones."""
    first = next((e.columns for group in groups for e in group.episodes if e.num_loss_tokens), {})
    return {name: column[:0] for name, column in first.items()}


def has_advantage(group: TrainGroup) -> bool:
    return any(map(np.count_nonzero, group.advantages))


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
    is_zero = [not np.count_nonzero(advantage) for advantage in group.advantages]
    if group.is_indivisible or all(is_zero) or not any(is_zero):
        return [group]
    zeros, others = chosen_of(group, is_zero), chosen_of(group, [not each for each in is_zero])
    spared, rest, together = (GroupRows.of(each).length for each in (zeros, others, group))
    return [others, zeros] if spared > 2 * (spared + rest - together) else [group]


@dataclass(frozen=True)
class _Load:
    """What goes into one microbatch, alone or with other loads."""

    groups: Sequence[TrainGroup] = ()
    length: int = 0
    cost: int = 0  # against the budget
    part: range | None = None  # as `Microbatch` has it


_Unit = list[_Load]  # what one rank must take: one load, or all parts of an episode


class _Budget:
    """A microbatch's size limit: in tokens with sequence packing, and in sequences without."""

    def __init__(self, spec: PolicySpec) -> None:
        policy = spec.settings["policy"]
        self.shares = shares_prompts(spec.settings, spec.fields)
        self.by_tokens = policy["sequence_packing"]["enabled"]
        self.longest = policy["max_total_sequence_length"]
        self.limit = policy["train_micro_batch_size"] * spec.algorithm.batch_unit
        if self.by_tokens:
            self.limit = microbatch_tokens(spec.settings)

    def cost(self, rows: GroupRows) -> int:
        tokens = max(rows.length, rows.branch_keys // KEYS_PER_TOKEN)
        return tokens if self.by_tokens else max(rows.episodes, -(-tokens // self.longest))

    def load(self, groups: Sequence[TrainGroup], part: range | None = None) -> _Load:
        rows = [GroupRows.of(group, self.shares, part=part) for group in groups]
        return _Load(groups, sum(each.length for each in rows), sum(map(self.cost, rows)), part)

    def units(self, group: TrainGroup) -> list[_Unit]:
        """Cut a group into runs of episodes that fit. Each run repeats what they share."""
        count = len(group.episodes)
        if not self.shares:
            parts = [part_of(group, index, index + 1) for index in range(count)]
        elif group.is_indivisible:
            parts = [group]
        else:
            runs = self._runs(group.prompt, [(episode, None) for episode in group.episodes])
            parts = [part_of(group, run.start, run.stop) for run in runs]
        return [[self.load(parts)]] if group.is_indivisible else list(map(self._unit, parts))

    def _unit(self, group: TrainGroup) -> _Unit:
        """The group as one load, or its one episode in parts if that is a tree too large to fit."""
        whole = self.load([group])
        if whole.cost <= self.limit or len(group.episodes[0].branches) < 2:
            return [whole]
        (episode,) = group.episodes
        branches = [(episode, range(index, index + 1)) for index in range(len(episode.branches))]
        return [self.load([group], run) for run in self._runs(group.prompt, branches)]

    def _runs(
        self, prompt: Tokens, items: Sequence[tuple[Episode, range | None]]
    ) -> Iterator[range]:
        """Cut episodes, or branches of one, into runs that fit."""
        start, rows = 0, GroupRows(prompt, self.shares)
        for index, item in enumerate(items):
            rows.add(*item)
            if self.cost(rows) > self.limit and index > start:
                yield range(start, index)
                start, rows = index, GroupRows(prompt, self.shares)
                rows.add(*item)
        yield range(start, len(items))

    def first_fit(self, units: Sequence[_Unit]) -> list[_Load]:
        """Fill microbatches. An episode's parts come first, each by itself and in order."""
        loads = [load for unit in units for load in unit]
        bins: list[_Load] = []
        for load in (each for each in loads if each.part is None):
            fitting = (n for n, each in enumerate(bins) if each.cost + load.cost <= self.limit)
            if (index := next(fitting, None)) is None:
                bins.append(load)
            else:
                held = bins[index]
                groups = [*held.groups, *load.groups]
                bins[index] = _Load(groups, held.length + load.length, held.cost + load.cost)
        return [each for each in loads if each.part is not None] + bins


def pack(
    groups: Sequence[TrainGroup],
    spec: PolicySpec,
    columns: Mapping[str, NDArray[Any]],
    at_least: int,
) -> list[list[Microbatch]]:
    """Pack the groups into equally many microbatches for each data-parallel rank."""
    budget, ranks = _Budget(spec), spec.layout.dp
    units = [unit for group in groups for unit in budget.units(group)]
    packed = [budget.first_fit(share) for share in _balance(units, ranks, budget)]
    # Ranks run their collectives together, so one with fewer microbatches runs padding.
    count = max(at_least, *map(len, packed))
    packed = [loads + [_Load()] * (count - len(loads)) for loads in packed]
    multiple = spec.token_multiple * (2 * spec.layout.cp if spec.layout.cp > 1 else 1)
    by_rank: list[list[Microbatch]] = [[] for _ in range(ranks)]
    for at_once in zip(*packed, strict=True):
        longest = max(load.length for load in at_once) if spec.needs_equal_lengths else 0
        is_later_part = any(load.part and load.part.start for load in at_once)
        for own, load in zip(by_rank, at_once, strict=True):
            length = -(-max(load.length, longest, 1) // multiple) * multiple
            own.append(Microbatch(load.groups, length, columns, load.part, is_later_part))
    return by_rank


def _length(unit: _Unit) -> int:
    return sum(load.length for load in unit)


def _balance(units: list[_Unit], ranks: int, budget: _Budget) -> list[list[_Unit]]:
    """Assign the units, longest first, each to the rank with the fewest tokens.

    A unit is halved only where a rank would stand idle.
    """
    units = sorted(units, key=_length, reverse=True)
    while len(units) < ranks:
        divisible = [
            index
            for index, group in enumerate(unit[0].groups[0] for unit in units)
            if len(group.episodes) > 1 and not group.is_indivisible
        ]
        if not divisible:
            break
        (group,) = units.pop(divisible[0])[0].groups
        count = len(group.episodes)
        halves = part_of(group, 0, count // 2), part_of(group, count // 2, count)
        units += [[budget.load([half])] for half in halves]
        units.sort(key=_length, reverse=True)
    shares: list[list[_Unit]] = [[] for _ in range(ranks)]
    tokens = [0] * ranks
    for unit in units:
        rank = tokens.index(min(tokens))
        shares[rank].append(unit)
        tokens[rank] += _length(unit)
    return shares
