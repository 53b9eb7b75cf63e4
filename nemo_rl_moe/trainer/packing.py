"""Share an optimizer step's sequences among data-parallel ranks, and pack them into microbatches."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress

from nemo_rl_moe.spec.policy_spec import PolicySpec
from nemo_rl_moe.types import Microbatch, StepShare, Totals, TrainGroup


def share_step(groups: Sequence[TrainGroup], spec: PolicySpec) -> list[StepShare]:
    """One share for each data-parallel rank."""
    lengths = [
        (len(group.prompt), len(completion.tokens))
        for group in groups
        for completion in group.completions
    ]
    totals = Totals(
        sequences=max(len(lengths), 1),
        loss_tokens=max(sum(completion for _, completion in lengths), 1),
        tokens=max(sum(prompt + completion - 1 for prompt, completion in lengths), 1),
    )
    trained, observed = list(groups), []
    if not (
        spec.settings["loss_fn"]["reference_policy_kl_penalty"]
        or spec.balancing
        or spec.fields.moe_z_loss_coeff
    ):
        # Nothing else in the loss needs a sequence whose advantage is 0.
        parts = [part for group in groups for part in _split_off_zeros(group)]
        trained = [part for part in parts if any(part.advantages)]
        observed = [part for part in parts if not any(part.advantages)]
    shares = zip(
        _microbatches(trained, spec, at_least=1),
        _microbatches(observed, spec, at_least=0),
        strict=True,
    )
    return [StepShare(first, second, totals) for first, second in shares]


def part_of(group: TrainGroup, start: int, stop: int) -> TrainGroup:
    return replace(
        group, completions=group.completions[start:stop], advantages=group.advantages[start:stop]
    )


def chosen_of(group: TrainGroup, kept: Sequence[bool]) -> TrainGroup:
    return TrainGroup(
        group.prompt,
        list(compress(group.completions, kept)),
        list(compress(group.advantages, kept)),
    )


def _split_off_zeros(group: TrainGroup) -> list[TrainGroup]:
    """Where sparing their backward pass saves more tokens than a second copy of the prompt costs."""
    zeros, others = (
        chosen_of(group, [bool(a) == want for a in group.advantages]) for want in (False, True)
    )
    return (
        [others, zeros] if others.completions and zeros.length > 2 * len(group.prompt) else [group]
    )


class _Budget:
    """What fits in a microbatch: so many tokens with packing, so many sequences without."""

    def __init__(self, spec: PolicySpec) -> None:
        policy = spec.settings["policy"]
        self.by_tokens, self.limit = (
            policy["sequence_packing"]["enabled"],
            policy["train_micro_batch_size"],
        )
        if self.by_tokens:
            self.limit = (
                policy["sequence_packing"]["train_mb_tokens"]
                or self.limit * policy["max_total_sequence_length"]
            )

    def cost(self, group: TrainGroup) -> int:
        return group.length if self.by_tokens else len(group.completions)

    def cut(self, group: TrainGroup) -> Iterator[TrainGroup]:
        """Into runs of completions that fit. Each run repeats the prompt."""
        start, used = 0, len(group.prompt) * self.by_tokens
        for index, completion in enumerate(group.completions):
            cost = len(completion.tokens) - 1 if self.by_tokens else 1
            if used + cost > self.limit and index > start:
                yield part_of(group, start, index)
                start, used = index, len(group.prompt) * self.by_tokens
            used += cost
        yield part_of(group, start, len(group.completions))

    def first_fit(self, groups: Sequence[TrainGroup]) -> list[list[TrainGroup]]:
        bins: list[list[TrainGroup]] = []
        room: list[int] = []
        for group in groups:
            cost = self.cost(group)
            index = next((index for index, free in enumerate(room) if cost <= free), len(bins))
            if index == len(bins):
                bins.append([])
                room.append(self.limit)
            bins[index].append(group)
            room[index] -= cost
        return bins


def _microbatches(
    groups: Sequence[TrainGroup], spec: PolicySpec, at_least: int
) -> list[list[Microbatch]]:
    budget, ranks = _Budget(spec), spec.layout.dp
    # The auxiliary loss over a sequence needs each sequence to own its prompt.
    if spec.settings["policy"]["share_prompts"] and spec.balancing != "sequence":
        units = [unit for group in groups for unit in budget.cut(group)]
    else:
        units = [
            part_of(group, i, i + 1) for group in groups for i in range(len(group.completions))
        ]
    packed = [budget.first_fit(share) for share in _balance(units, ranks)]
    # Ranks exchange tokens and gradients in step, so one that has less runs padding.
    count = max(at_least, *map(len, packed))
    packed = [bins + [[]] * (count - len(bins)) for bins in packed]
    lengths = [[sum(unit.length for unit in units) for units in bins] for bins in packed]
    if spec.needs_equal_lengths:
        lengths = [list(map(max, zip(*lengths, strict=True)))] * ranks
    multiple = spec.token_multiple * (2 * spec.layout.cp if spec.layout.cp > 1 else 1)
    return [
        [
            Microbatch(units, -(-max(length, 1) // multiple) * multiple)
            for units, length in zip(*rank, strict=True)
        ]
        for rank in zip(packed, lengths, strict=True)
    ]


def _balance(units: list[TrainGroup], ranks: int) -> list[list[TrainGroup]]:
    """Longest first, each to the rank with the fewest tokens. A unit is halved only where a rank would stand idle."""
    units = sorted(units, key=lambda unit: -unit.length)
    while (
        len(units) < ranks
        and (wide := next((i for i, u in enumerate(units) if len(u.completions) > 1), None))
        is not None
    ):
        unit = units.pop(wide)
        half = len(unit.completions) // 2
        units = sorted(
            [*units, part_of(unit, 0, half), part_of(unit, half, 2 * half + 1)],
            key=lambda u: -u.length,
        )
    shares: list[list[TrainGroup]] = [[] for _ in range(ranks)]
    tokens = [0] * ranks
    for unit in units:
        rank = tokens.index(min(tokens))
        shares[rank].append(unit)
        tokens[rank] += unit.length
    return shares
