import typer

from nemo_rl_moe.cli.common import Overrides, RecipeName, reporting
from nemo_rl_moe.config.loading import read_recipe


def rehearse(recipe: RecipeName, overrides: Overrides = None) -> None:
    """Train a shrunken copy of a recipe on the CPU, in its kinds of parallelism, and compare it with one rank."""
    from nemo_rl_moe.rehearse.run import rehearse as run

    with reporting():
        agrees = run(read_recipe(recipe, overrides or ()), print)
    raise typer.Exit(0 if agrees else 1)
