"""The `train` command, which runs the algorithm that a recipe names."""

from nemo_rl_moe.cli.common import Overrides, RecipeName, reporting
from nemo_rl_moe.config.loading import read_recipe


def train(recipe: RecipeName, overrides: Overrides = None) -> None:
    """Check a recipe, then train."""
    from nemo_rl_moe.trainer.launch import launch

    with reporting():
        launch(read_recipe(recipe, overrides or ()))
