"""The `eval` command, which scores a model on the validation data."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from nemo_rl_moe.cli.common import AsJson, Overrides, RecipeName, print_json, reporting
from nemo_rl_moe.config.loading import read_recipe
from nemo_rl_moe.errors import inert

if TYPE_CHECKING:
    from nemo_rl_moe.trainer.evaluation import Comparison, Evaluation

CheckpointFolder = Annotated[
    Path | None,
    typer.Option(
        help="A step_N folder, or the folder that holds them. Without it, the base model."
    ),
]
Against = Annotated[
    str | None,
    typer.Option(
        metavar="PATH|base",
        help="Another checkpoint, or `base`, to compare --checkpoint with on the same prompts.",
    ),
]
Samples = Annotated[
    int | None,
    typer.Option("-k", "--samples", min=1, help="Completions a prompt: the largest k of pass@k."),
]
Out = Annotated[Path | None, typer.Option(help="A new JSON Lines file, for every completion.")]


def evaluate(
    recipe: RecipeName,
    overrides: Overrides = None,
    checkpoint: CheckpointFolder = None,
    against: Against = None,
    samples: Samples = None,
    out: Out = None,
    as_json: AsJson = False,
) -> None:
    """Accuracy and pass@k on the validation data, with 95% intervals."""
    from nemo_rl_moe.metrics.terminal import terminal
    from nemo_rl_moe.trainer.evaluation import evaluate as run

    with reporting(as_json), terminal(stderr=as_json):
        loaded = read_recipe(recipe, overrides or ()).for_command("eval")
        if samples:
            key = loaded.algorithm.key("val_num_generations_per_prompt")
            loaded = loaded.with_overrides([f"{key}={samples}"])
        found = run(loaded, checkpoint, out=out, against=against)
    if as_json:
        print_json(dataclasses.asdict(found))
        return
    _print_scores(found)
    if found.comparison:
        _print_scores(found.comparison.baseline)
        _print_comparison(found.comparison, found.is_pass_rate)


def _print_scores(found: "Evaluation") -> None:
    from nemo_rl_moe.metrics.terminal import percent

    model = f"Step {found.step}" if found.step else "The base model"
    print(
        f"{model} on {found.prompts} prompts x {found.samples_per_prompt} samples, "
        "with 95% intervals:"
    )
    _print_estimates(found, found.is_pass_rate, ".3f")
    if found.unscored:
        print(
            f"  unscored  {percent(found.unscored)} of the episodes, which these figures leave out"
        )
    for name, value in found.rewards.items():
        print(inert(f"  reward {name}: {value:.3f}"))
    print(
        f"Completions have {found.mean_length:.1f} tokens on average, "
        f"and {found.truncation_rate:.0%} were cut off."
    )
    if found.reward_failures:
        print(f"warning: a reward failed {found.reward_failures} times.")


def _print_comparison(found: "Comparison", is_pass_rate: bool) -> None:
    print(f"The first minus the second on {found.prompts} prompts, with paired 95% intervals:")
    _print_estimates(found, is_pass_rate and found.baseline.is_pass_rate, "+.3f")
    verdict = "The interval includes 0, so these prompts do not show which is better."
    if found.accuracy.low > 0 or found.accuracy.high < 0:
        verdict = f"The {'first' if found.accuracy.low > 0 else 'second'} is better."
    print(f"The first wins on {found.better} prompts, and loses on {found.worse}. {verdict}")


def _print_estimates(found: "Evaluation | Comparison", is_pass_rate: bool, form: str) -> None:
    mean, best = ("accuracy", "pass@") if is_pass_rate else ("reward", "best of ")
    estimates = {
        mean: found.accuracy,
        **{f"{best}{k}": each for k, each in found.pass_at.items()},
        **{f"{mean} on {name}:": each for name, each in found.sources.items()},
    }
    for name, each in estimates.items():
        print(inert(f"  {name:9} {each.value:{form}}  [{each.low:{form}}, {each.high:{form}}]"))
