"""Estimate how many of a source's rows a run would skip, as too long or with an empty column.

A row must be tokenised to know, so a large source is judged by a sample of its rows.
"""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from nemo_rl_moe.config.loading import LoadedRecipe
from nemo_rl_moe.data.prompts import PromptStream
from nemo_rl_moe.data.sources import UnusableRow
from nemo_rl_moe.errors import RecipeError

_KEY = "data.max_skipped_share"
_SMALL_SAMPLE, _LARGE_SAMPLE = 100, 5000  # sample sizes, in rows


class _Survey(NamedTuple):
    """The rows that would be skipped in a sample of one source."""

    measured: int
    too_long: list[int]  # the lengths of those rows
    empty: int

    @property
    def skipped_share(self) -> float:
        return (len(self.too_long) + self.empty) / max(self.measured, 1)


_surveys: WeakKeyDictionary[PromptStream, dict[tuple[int, int], _Survey]] = WeakKeyDictionary()


def require_enough_rows(recipe: LoadedRecipe, prompts: PromptStream) -> None:
    """Refuse a source of which more than `data.max_skipped_share` would be skipped."""
    allowed = recipe.settings["data"]["max_skipped_share"]
    for part, selection in enumerate(prompts.parts):
        # The small sample is enough if it finds far fewer skipped rows than are allowed.
        if _survey(prompts, part, _SMALL_SAMPLE).skipped_share < allowed - 0.25:
            continue
        if (survey := _survey(prompts, part, _LARGE_SAMPLE)).skipped_share > allowed:
            path = selection.examples.source.path
            message = _refusal(path, survey, allowed, prompts.longest)
            raise RecipeError([recipe.finding("error", path, message)])


def rows_that_train(recipe: LoadedRecipe, prompts: PromptStream) -> int:
    """Estimate an epoch's rows that are not skipped, for the learning-rate schedule's length."""
    drawn = recipe.algorithm.max_num_steps * recipe.algorithm.rows_drawn_per_step
    sizes = prompts.draws_by_part

    def counted(sample: int) -> int:
        shares = [_survey(prompts, part, sample).skipped_share for part in range(len(sizes))]
        return round(float(np.dot(sizes, 1 - np.array(shares))))

    # If max_num_steps ends the run long before the data does, a rough count is enough.
    rough = counted(_SMALL_SAMPLE)
    return rough if rough * prompts.epochs >= 2 * drawn else counted(_LARGE_SAMPLE)


def _survey(prompts: PromptStream, part: int, sample: int) -> _Survey:
    """Tokenise at most `sample` rows of one source. The result is cached for each stream."""
    known = _surveys.setdefault(prompts, {})
    key = part, min(sample, len(prompts.parts[part].rows))
    if key not in known:
        known[key] = _measure(prompts, *key)
    return known[key]


def _measure(prompts: PromptStream, part: int, sample: int) -> _Survey:
    rows = prompts.parts[part].rows
    distinct = np.unique(rows, return_index=True)[1]  # `repeat` lists a row many times
    if len(distinct) > sample:
        distinct = np.sort(np.random.default_rng(0).choice(distinct, sample, replace=False))
    too_long, empty = [], 0
    for index in distinct + prompts.ends[part]:
        try:
            if (length := prompts[index].length) > prompts.longest:
                too_long.append(length)
        except UnusableRow:
            empty += 1
    return _Survey(len(distinct), too_long, empty)


def _refusal(path: str, survey: _Survey, allowed: float, longest: int) -> str:
    causes, fix = [], "Name the right columns"
    if survey.too_long:
        median = int(np.median(survey.too_long))
        causes.append(f"{len(survey.too_long):,} are over {longest:,} tokens (median {median:,})")
        fix = "Raise policy.max_total_sequence_length and data.max_input_seq_length"
    if survey.empty:
        causes.append(f"{survey.empty:,} cannot be used")
    return (
        f"{path} would skip {survey.skipped_share:.0%} of its rows, and {_KEY} is {allowed:g}: "
        f"of {survey.measured:,} rows, {' and '.join(causes)}.\n"
        f"  {fix}, or raise {_KEY} to go on with the rest. `nemo-rl-moe data` lists the rows."
    )
