"""The `serve` command, which lets a person try a model with any OpenAI client."""

from typing import TYPE_CHECKING

from nemo_rl_moe.cli.common import AsJson, Overrides, RecipeName, print_json, reporting
from nemo_rl_moe.cli.evaluate import CheckpointFolder
from nemo_rl_moe.config.loading import read_recipe
from nemo_rl_moe.errors import inert

if TYPE_CHECKING:
    from nemo_rl_moe.endpoint.server import Endpoint


def serve(
    recipe: RecipeName,
    overrides: Overrides = None,
    checkpoint: CheckpointFolder = None,
    as_json: AsJson = False,
) -> None:
    """Serve the model at an OpenAI-compatible endpoint, and print its address and key."""
    from nemo_rl_moe.metrics.terminal import terminal
    from nemo_rl_moe.trainer.serving import serve as run

    def announce(endpoint: "Endpoint", key: str) -> None:
        if as_json:
            print_json({"base_url": endpoint.base_url, "api_key": key, "model": endpoint.model})
        else:
            print(inert(f"Serving {endpoint.model} until Ctrl-C. Give your client these:"))
            print(f"OPENAI_BASE_URL={endpoint.base_url}\nOPENAI_API_KEY={key}")

    with reporting(as_json), terminal(stderr=as_json):
        run(read_recipe(recipe, overrides or ()), checkpoint, announce)
