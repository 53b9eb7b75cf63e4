"""Compute what the `data` command shows: row counts, prompt lengths, samples and rewards."""

import json
import logging
from collections.abc import Iterator
from typing import Any

import numpy as np

from nemo_rl_moe.chat.completions import CompletionDecoder
from nemo_rl_moe.chat.format import ChatFormat
from nemo_rl_moe.chat.proof import example_episode
from nemo_rl_moe.chat.supervised import Piece
from nemo_rl_moe.chat.template import Chat
from nemo_rl_moe.config.environments import probe
from nemo_rl_moe.data.prompts import Data, PromptStream
from nemo_rl_moe.data.sources import UnusableRow
from nemo_rl_moe.envs.results import as_text
from nemo_rl_moe.rewards.calls import Sample
from nemo_rl_moe.rewards.totals import total
from nemo_rl_moe.spec.resolved import ResolvedConfig
from nemo_rl_moe.trainer.chat_setup import open_data
from nemo_rl_moe.trainer.collectors import open_scorer
from nemo_rl_moe.types import Prompt
from nemo_rl_moe.usercode.environments import EnvironmentInterface

logger = logging.getLogger(__name__)

MEASURED_ROWS = 2000
_LISTED_DROPS = 10


def preview(
    resolved: ResolvedConfig,
    chat_format: ChatFormat,
    samples: int,
    every_row: bool,
    answer: str | None = None,
) -> dict[str, Any]:
    """Survey a recipe's data. Samples come in the order of the sources, which training shuffles."""
    if answer is not None:
        resolved.recipe.for_command("data --score")
    data = open_data(resolved, chat_format)
    train, validation = data.streams(chat_format)
    parts = [part._replace(rows=np.arange(len(part.examples))) for part in train.parts]
    whole = PromptStream(parts, chat_format, train.longest, 1, None)
    prompts = whole.draw(samples)
    shown = [_sample(prompt, chat_format) for prompt in prompts]
    if answer is not None:
        scores = list(_scores(data, chat_format, prompts, answer))
        shown = [sample | own for sample, own in zip(shown, scores, strict=True)]
    return {
        "rows": len(whole),
        "longest_allowed": train.longest,
        "train": _survey(train, every_row),
        "validation": _survey(validation, every_row),
        "samples": shown,
    }


def _sample(prompt: Prompt, chat_format: ChatFormat) -> dict[str, Any]:
    sample: dict[str, Any] = {
        "prompt": prompt.text,
        "answer": prompt.answer,
        "tokens": len(prompt.tokens),
        "place": prompt.place,
    }
    if prompt.interaction and prompt.interaction.agent:
        agent = prompt.interaction.agent.function
        return sample | {"agent": agent, "row": json.loads(as_text(dict(prompt.row)))}
    if prompt.rejected:
        sample["rejected"] = _sample(prompt.rejected, chat_format)
        del sample["rejected"]["answer"]  # that is the chosen one
    if prompt.interaction:
        chat = Chat(prompt.messages, prompt.tools, prompt.template_kwargs, prompt.place)
        dialogue = chat_format.dialogue(chat, prompt.text)
        found = probe(chat_format.recipe, prompt.interaction)
        pieces = example_episode(
            dialogue, found if isinstance(found, EnvironmentInterface) else None
        )
    elif (mask := prompt.loss_mask) is not None:
        runs = np.split(prompt.tokens, np.flatnonzero(np.diff(mask)) + 1)
        texts = [chat_format.hf.decode(run.tolist()) for run in runs]
        pieces = [Piece(text, has_loss=at % 2 == 1) for at, text in enumerate(texts)]
        sample["with_loss"] = texts[1::2]
    else:
        return sample
    return sample | {"conversation": [{"text": text, "loss": loss} for text, loss in pieces]}


def _scores(
    data: Data, chat_format: ChatFormat, prompts: list[Prompt], text: str
) -> Iterator[dict[str, Any]]:
    """What each reward gives `text`, were the model to sample it as the answer to each prompt."""
    hf = chat_format.hf
    ending = [] if hf.eos_token_id is None else [hf.eos_token_id]
    tokens = hf.encode(as_text(text), add_special_tokens=False)
    sampled = np.array(tokens if tokens[-1:] == ending else tokens + ending, np.int32)
    decoder = CompletionDecoder(chat_format, data.recipe.settings, ending)
    if hf.unk_token_id in tokens and hf.unk_token not in text:
        logger.warning("the tokenizer lacks characters of that text, so the model cannot write it.")
    else:
        (text,) = decoder.decode([sampled])
    with open_scorer(data, decoder) as scorer:
        for sample in (Sample(prompt, text, sampled) for prompt in prompts):
            pending = scorer.begin(sample) | scorer.begin_group([sample])[0]
            (verdicts,) = scorer.accept([sample], [pending])
            found = total(verdicts, sample.prompt.failure_score)
            own = {reward.name: each.score.value for reward, each in verdicts.items()}
            yield {
                "reward": None if found.unscored else found.reward,
                "rewards": {**own, **found.parts},
                "failures": {r.name: each.detail for r, each in verdicts.items() if each.failure},
            }


def _survey(prompts: PromptStream, every_row: bool) -> dict[str, Any]:
    """Measure the prompts' lengths. A long source is sampled at evenly spaced rows."""
    count = len(prompts) if every_row else min(len(prompts), MEASURED_ROWS)
    lengths, dropped = [], []
    for index in np.linspace(0, len(prompts) - 1, count).round().astype(int):
        try:
            prompt = prompts[index]
        except UnusableRow as error:
            dropped.append(str(error).partition(". Fill")[0])
            continue
        lengths.append(prompt.length)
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
