import yaml

from nemo_rl_moe.checks import explain as explanation
from nemo_rl_moe.cli.common import (
    AsJson,
    Overrides,
    RecipeName,
    print_json,
    readable_plan,
    reporting,
)
from nemo_rl_moe.config.validation import show


def explain(recipe: RecipeName, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Show the resolved recipe, and each backend value with its origin and what it overrode."""
    with reporting(as_json):
        document = explanation.explain(readable_plan(recipe, overrides))
    if as_json:
        print_json(document)
        return
    print("# The resolved recipe")
    print(yaml.safe_dump(document["recipe"], sort_keys=False, allow_unicode=True))
    print("# Backend values")
    for name, entry in document["backend"].items():
        print(f"{f'{name} = ' + show(entry['value']):58} {entry['origin']:9} {entry['source']}")
        for earlier in entry["overrode"]:
            print(
                f"{'    overrode ' + show(earlier['value']):58} {earlier['origin']:9} {earlier['source']}"
            )
