"""What `data` shows: the rows, their prompts' lengths, and the first, with rewards."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from nemo_rl_moe.config.loading import LoadedRecipe
from nemo_rl_moe.data.prompts import PromptStream, open_prompts
from nemo_rl_moe.data.sources import UnusableRow
from nemo_rl_moe.data.tokenizer import ChatTokenizer
from nemo_rl_moe.envs.results import as_text
from nemo_rl_moe.rewards.calls import Sample
from nemo_rl_moe.rewards.scorer import Scorer, parts, total
from nemo_rl_moe.types import Prompt

MEASURED_ROWS = 2000
_LISTED_DROPS = 10


def preview(
    recipe: LoadedRecipe,
    tokenizer: ChatTokenizer,
    samples: int,
    every_row: bool,
    answer: str | None = None,
) -> dict[str, Any]:
    """Survey a recipe's data. Samples come in the order of the sources, which training shuffles."""
    train, validation = open_prompts(recipe, tokenizer)
    parts = [part._replace(rows=np.arange(len(part.examples))) for part in train.parts]
    whole = PromptStream(parts, tokenizer, train.longest, 1, None)
    prompts = whole.draw(samples)
    shown = [_sample(prompt, tokenizer) for prompt in prompts]
    if answer is not None:
        scores = list(_scores(recipe.for_command("data --score"), tokenizer, prompts, answer))
        shown = [sample | own for sample, own in zip(shown, scores, strict=True)]
    return {
        "rows": len(whole),
        "longest_allowed": train.longest,
        "train": _survey(train, every_row),
        "validation": _survey(validation, every_row),
        "samples": shown,
    }


def _sample(prompt: Prompt, tokenizer: ChatTokenizer) -> dict[str, Any]:
    sample = {
        "prompt": prompt.text,
        "answer": prompt.answer,
        "tokens": len(prompt.tokens),
        "place": prompt.place,
    }
    if (mask := prompt.loss_mask) is None:
        return sample
    runs = np.split(prompt.tokens, np.flatnonzero(np.diff(mask)) + 1)
    return sample | {"with_loss": [tokenizer.hf.decode(run.tolist()) for run in runs[1::2]]}


def _scores(
    recipe: LoadedRecipe, tokenizer: ChatTokenizer, prompts: list[Prompt], text: str
) -> Iterator[dict[str, Any]]:
    """What each reward gives `text`, as the only completion of each prompt."""
    tokens = np.array(tokenizer.hf.encode(as_text(text), add_special_tokens=False), np.int32)
    with contextlib.closing(Scorer(recipe)) as scorer:
        for sample in (Sample(prompt, text, tokens) for prompt in prompts):
            pending = scorer.begin(sample) | scorer.begin_group([sample])[0]
            (verdicts,) = scorer.accept([sample], [pending])
            yield {
                "reward": total(verdicts),
                "rewards": {reward.name: None for reward in verdicts} | parts(verdicts),
                "failures": {r.name: each.detail for r, each in verdicts.items() if each.failure},
            }


def _survey(prompts: PromptStream, every_row: bool) -> dict[str, Any]:
    """Measure the prompts' lengths. In a long source, rows at even steps stand for the rest."""
    count = len(prompts) if every_row else min(len(prompts), MEASURED_ROWS)
    lengths, dropped = [], []
    for index in np.linspace(0, len(prompts) - 1, count).round().astype(int):
        try:
            prompt = prompts[index]
        except UnusableRow as error:
            dropped.append(str(error).partition(". Fill")[0])
            continue
        lengths.append(len(prompt.tokens))
        if lengths[-1] > prompts.longest:
            dropped.append(f"{prompt.place}: {lengths[-1]} tokens")
    percentiles = {"least": 0, "median": 50, "p95": 95, "most": 100} if lengths else {}
    return {
        "rows": len(prompts),
        "measured": count,
        "tokens": {name: round(np.percentile(lengths, at)) for name, at in percentiles.items()},
        "too_long": sum(length > prompts.longest for length in lengths),
        "empty": count - len(lengths),
        "dropped": dropped[:_LISTED_DROPS],
    }
