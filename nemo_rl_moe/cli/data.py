import sys
from typing import Annotated, Any

import typer

from nemo_rl_moe.checks import data_rules
from nemo_rl_moe.cli.common import (
    AsJson,
    Overrides,
    RecipeName,
    print_json,
    readable_plan,
    reporting,
)
from nemo_rl_moe.errors import RecipeError, inert

Count = Annotated[int, typer.Option("--samples", "-n", min=0, help="How many prompts to show.")]
EveryRow = Annotated[
    bool, typer.Option("--all", help="Measure every row's length, however many there are.")
]


def data(
    recipe: RecipeName,
    overrides: Overrides = None,
    as_json: AsJson = False,
    count: Count = 5,
    every: EveryRow = False,
) -> None:
    """Preview the prompts as the model will see them, their lengths, and the rows to be dropped."""
    from nemo_rl_moe.data.preview import preview
    from nemo_rl_moe.data.tokenizer import ChatTokenizer
    from nemo_rl_moe.metrics.terminal import collected_warnings
    from nemo_rl_moe.trainer.prepare import model_folder

    with reporting(as_json), collected_warnings() as warnings:
        plan = readable_plan(recipe, overrides)
        findings = [
            *(f for f in plan.findings if f.key == "policy.model_name"),
            *data_rules.data(plan),
        ]
        if blocking := [finding for finding in findings if finding.blocks]:
            raise RecipeError(blocking)
        warnings += [str(finding) for finding in findings if finding.level == "warning"]
        named = plan.get("policy.tokenizer.name") not in (None, plan.get("policy.model_name"))
        tokenizer = ChatTokenizer(plan.recipe, None if named else model_folder(plan, weights=False))
        found = preview(plan.recipe, tokenizer, count, every)
    for warning in warnings:
        print(inert(f"warning: {warning}"), file=sys.stderr)
    if as_json:
        print_json(found | {"warnings": warnings})
        return
    for sample in found["samples"]:
        heading = f"--- {sample['place']}, {sample['tokens']} tokens"
        print(inert(f"{heading}\n{sample['prompt']}\n--- answer: {sample['answer']}\n"))
    print(f"{found['rows']:,} rows read. A prompt may have {found['longest_allowed']:,} tokens.")
    for split in ("train", "validation"):
        print(inert(f"{split}: {_summary(found[split])}"))


def _summary(survey: dict[str, Any]) -> str:
    if not survey["rows"]:
        return "no rows"
    lengths = ", ".join(f"{name} {count:,}" for name, count in survey["tokens"].items())
    among = ""
    if survey["measured"] != survey["rows"]:
        among = f" among {survey['measured']:,} measured (--all for every row)"
    drops = f"{survey['too_long']:,} too long and {survey['empty']:,} empty are dropped{among}"
    return "\n  ".join([f"{survey['rows']:,} rows; tokens: {lengths}; {drops}", *survey["dropped"]])
