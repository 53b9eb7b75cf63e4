"""Choose the rows that `split_validation_size` holds out of a source, and `max_samples` keeps.

Many data sets have several rows for one prompt. All of a prompt's rows go to the same side, so that
the model is never validated on a prompt that it trains on.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from nemo_rl_moe.data.sources import NO_PROMPT, Examples

Rows = NDArray[np.int64]
Hashes = NDArray[np.uint64]


def drawn_rows(examples: Examples) -> Rows:
    """Draw the stated share of the rows at random, without regard to their prompts."""
    order, wanted = _shuffled(examples)
    return order[:wanted]


def sampled(examples: Examples, rows: Rows) -> Rows:
    """Keep the same random share of `rows` as the source's `max_samples` is of all of its rows."""
    most = examples.source.config.get("max_samples")
    if not most or most >= len(examples):
        return rows
    count = max(round(len(rows) * most / len(examples)), 1)
    return rows[np.sort(np.random.default_rng(seed_of(examples)).permutation(len(rows))[:count])]


def seed_of(examples: Examples) -> int:
    seed = examples.source.config.get("seed")
    return examples.source.recipe.algorithm.seed if seed is None else seed


def shares_a_prompt(train: Sequence[Examples], held_out: Sequence[Rows]) -> bool:
    """Whether a held-out row's prompt is also that of a training row, in any source."""
    if not any(map(len, held_out)):
        return False
    parts = [(each.hashes.prompt, rows) for each, rows in zip(train, held_out, strict=True)]
    validated = np.concatenate([prompts[rows] for prompts, rows in parts])
    trained = np.concatenate([np.delete(prompts, rows) for prompts, rows in parts])
    return bool(np.isin(validated[validated != NO_PROMPT], trained).any())


def held_out_by_prompt(
    train: Sequence[Examples], earlier_keys: Sequence[str]
) -> tuple[list[Rows], list[str]]:
    """Hold out whole prompts. Returns each source's held-out rows, and their keys for a resume.

    Rows whose key is in `earlier_keys` stay held out. A source without such rows draws new prompts.
    """
    keys = [np.array([int(key, 16) for key in earlier_keys], np.uint64)]
    drawn = [_drawn_prompts(each) for each in train if not np.isin(each.hashes.key, keys[0]).any()]
    if drawn:
        prompts = np.concatenate(drawn)
        keys += [each.hashes.key[_rows_among(each.hashes.prompt, prompts)] for each in train]
    distinct = _distinct(np.concatenate(keys))

    held_out = []
    for examples in train:
        rows = _repeats_last(_rows_among(examples.hashes.key, distinct), examples.hashes.prompt)
        # A source with a single prompt, such as an environment's, can only be split by row.
        held_out.append(rows if len(rows) else drawn_rows(examples))
    return held_out, as_keys(distinct)


def as_keys(hashes: Hashes) -> list[str]:
    """Format the distinct hashes, in order, as the hex keys that a checkpoint stores."""
    return [f"{key:016x}" for key in _distinct(hashes).tolist()]


def _shuffled(examples: Examples) -> tuple[Rows, int]:
    """Shuffle a source's row indices by its seed. Also returns how many to hold out."""
    config, count = examples.source.config, len(examples)
    if not (share := config.get("split_validation_size")):
        return np.arange(0), 0
    order = np.random.default_rng(seed_of(examples)).permutation(count)
    return order, min(max(round(share * count), 1), count - 1)


def _drawn_prompts(examples: Examples) -> Hashes:
    """Draw prompts whose rows fill the stated share without exceeding it, or else the rarest."""
    order, room = _shuffled(examples)
    shuffled = examples.hashes.prompt[order]
    prompts, first, sizes = np.unique(
        shuffled[shuffled != NO_PROMPT], return_index=True, return_counts=True
    )
    if len(prompts) < 2:
        return prompts[:0]
    in_order = np.argsort(first)
    prompts, sizes = prompts[in_order], sizes[in_order]
    taken, room = [], min(room, int(sizes.sum()) - 1)  # one prompt is always left to train on
    for index, size in enumerate(sizes.tolist()):
        if size <= room:
            taken.append(index)
            room -= size
    return prompts[taken or [int(sizes.argmin())]]


def _distinct(hashes: Hashes) -> Hashes:
    """Each hash once, in the order of first appearance."""
    hashes = hashes[hashes != NO_PROMPT]
    return hashes[np.sort(np.unique(hashes, return_index=True)[1])]


def _rows_among(hashes: Hashes, wanted: Hashes) -> Rows:
    """The rows whose hash is one of `wanted`, in the order of `wanted`."""
    rows = np.flatnonzero(np.isin(hashes, wanted))
    sorter = np.argsort(wanted, kind="stable")
    places = sorter[np.searchsorted(wanted, hashes[rows], sorter=sorter)]
    return rows[np.argsort(places, kind="stable")]


def _repeats_last(rows: Rows, prompts: Hashes) -> Rows:
    """Put each prompt's first row ahead of every repeat, as `max_val_samples` takes the first."""
    is_first = np.zeros(len(rows), bool)
    is_first[np.unique(prompts[rows], return_index=True)[1]] = True
    return np.concatenate([rows[is_first], rows[~is_first]])
