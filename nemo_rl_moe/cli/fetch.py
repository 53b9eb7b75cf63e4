"""The `fetch` command, which downloads a recipe's inputs ahead of a run."""

from nemo_rl_moe.cli.common import Overrides, RecipeName, reporting
from nemo_rl_moe.config.loading import read_recipe
from nemo_rl_moe.errors import inert


def fetch(recipe: RecipeName, overrides: Overrides = None) -> None:
    """Download and check a recipe's model, tokenizer and data. It needs no GPU."""
    from nemo_rl_moe.metrics.terminal import terminal
    from nemo_rl_moe.trainer.prepare import fetch_inputs

    with reporting(), terminal():
        run = fetch_inputs(read_recipe(recipe, overrides or ()))
    model = f"The model is in {run.spec.weights}" if run.spec.weights else "The model is random"
    print(inert(f"{model}, and the data has {len(run.prompts):,} training rows."))
    for name, role in run.roles.items():
        where = f"in {role.spec.weights}" if role.spec.weights else "random"
        print(inert(f"The {name} is {where}."))
    print(inert(f"{recipe} can start without a download."))
