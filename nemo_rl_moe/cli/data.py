"""The `data` command, which previews a recipe's prompts."""

import json
import sys
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from nemo_rl_moe.checks import code_rules, data_rules
from nemo_rl_moe.cli.common import (
    AsJson,
    Overrides,
    RecipeName,
    print_json,
    readable_config,
    reporting,
)
from nemo_rl_moe.errors import RecipeError, inert

_WITH_LOSS = (
    "\N{MATHEMATICAL LEFT WHITE SQUARE BRACKET}{}\N{MATHEMATICAL RIGHT WHITE SQUARE BRACKET}"
)
_LEGEND = f"--- with loss: the text in {_WITH_LOSS.format(' ')}"

Count = Annotated[int, typer.Option("--samples", "-n", min=0, help="How many prompts to show.")]
EveryRow = Annotated[
    bool, typer.Option("--all", help="Measure every row's length, however many there are.")
]
Answer = Annotated[
    str | None,
    typer.Option(metavar="TEXT", help="Show what each reward gives this answer to those prompts."),
]


def data(
    recipe: RecipeName,
    overrides: Overrides = None,
    as_json: AsJson = False,
    count: Count = 5,
    every: EveryRow = False,
    score: Answer = None,
) -> None:
    """Preview the prompts as the model will see them, their lengths, and the rows to be dropped."""
    from nemo_rl_moe.metrics.terminal import collected_warnings
    from nemo_rl_moe.trainer.chat_setup import open_chat_format
    from nemo_rl_moe.trainer.preview import preview

    with reporting(as_json), collected_warnings() as warnings:
        resolved = readable_config(recipe, overrides)
        findings = [
            *(f for f in resolved.findings if f.key == "policy.model_name"),
            *data_rules.data(resolved),
            *code_rules.names(resolved),
        ]
        if blocking := [finding for finding in findings if finding.blocks]:
            raise RecipeError(blocking)
        warnings += [str(finding) for finding in findings if finding.level == "warning"]
        found = preview(resolved, open_chat_format(resolved), count, every, score)
    for warning in warnings:
        print(inert(f"warning: {warning}"), file=sys.stderr)
    if as_json:
        print_json(found | {"warnings": warnings})
        return
    for sample in found["samples"]:
        lines = _pair(sample) if "rejected" in sample else _single(sample)
        print(inert("\n".join([*lines, ""])))
    print(f"{found['rows']:,} rows read. A prompt may have {found['longest_allowed']:,} tokens.")
    for split in ("train", "validation"):
        print(inert(f"{split}: {_summary(found[split])}"))


def _conversation(sample: dict[str, Any]) -> str:
    """The prompt, or the whole conversation with brackets around what has loss."""
    pieces = sample.get("conversation") or [{"text": sample["prompt"], "loss": False}]
    return "".join(_WITH_LOSS.format(p["text"]) if p["loss"] else p["text"] for p in pieces)


def _pair(sample: dict[str, Any]) -> Iterator[str]:
    yield f"--- {sample['place']}"
    for name, chat in (("chosen", sample), ("rejected", sample["rejected"])):
        yield from (f"--- {name}, {chat['tokens']} tokens", _conversation(chat))
    if "with_loss" in sample:
        yield _LEGEND


def _single(sample: dict[str, Any]) -> Iterator[str]:
    yield from (f"--- {sample['place']}, {sample['tokens']} tokens", _conversation(sample))
    if "with_loss" in sample:
        yield _LEGEND
    else:
        if "agent" in sample:
            yield f"--- the model sees only what {sample['agent']} writes from the row"
            yield f"--- row: {json.dumps(sample['row'], ensure_ascii=False):.2000}"
        if "conversation" in sample:
            yield f"--- a made-up episode; with loss: the text in {_WITH_LOSS.format(' ')}"
        yield f"--- answer: {sample['answer']}"
    if "reward" in sample:
        for name, value in sample["rewards"].items():
            if value is not None or name not in sample["failures"]:
                yield f"--- reward {name}: {'does not apply' if value is None else f'{value:g}'}"
        yield from (f"--- {name} failed: {why}" for name, why in sample["failures"].items())
        yield (
            "--- unscored"
            if sample["reward"] is None
            else f"--- weighted sum: {sample['reward']:g}"
        )


def _summary(survey: dict[str, Any]) -> str:
    if not survey["rows"]:
        return "no rows"
    lengths = ", ".join(f"{name} {count:,}" for name, count in survey["tokens"].items())
    among = ""
    if survey["measured"] != survey["rows"]:
        among = f" among {survey['measured']:,} measured (--all for every row)"
    drops = f"{survey['too_long']:,} too long and {survey['empty']:,} empty are dropped{among}"
    return "\n  ".join([f"{survey['rows']:,} rows; tokens: {lengths}; {drops}", *survey["dropped"]])
