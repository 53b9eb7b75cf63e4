"""What `data` shows: the number of rows, the lengths of their prompts, and the first of them."""

from typing import Any

import numpy as np

from nemo_rl_moe.config.loading import LoadedRecipe
from nemo_rl_moe.data.prompts import PromptStream, open_prompts
from nemo_rl_moe.data.sources import UnusableRow
from nemo_rl_moe.data.tokenizer import ChatTokenizer

MEASURED_ROWS = 2000
_LISTED_DROPS = 10


def preview(
    recipe: LoadedRecipe, tokenizer: ChatTokenizer, samples: int, every_row: bool
) -> dict[str, Any]:
    """Survey a recipe's data. Samples come in the order of the sources, which training shuffles."""
    train, validation = open_prompts(recipe, tokenizer)
    parts = [part._replace(rows=np.arange(len(part.examples))) for part in train.parts]
    whole = PromptStream(parts, tokenizer, train.longest, 1, None)
    return {
        "rows": len(whole),
        "longest_allowed": train.longest,
        "train": _survey(train, every_row),
        "validation": _survey(validation, every_row),
        "samples": [
            {
                "prompt": prompt.text,
                "answer": prompt.answer,
                "tokens": len(prompt.tokens),
                "place": prompt.place,
            }
            for prompt in whole.draw(samples)
        ],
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
