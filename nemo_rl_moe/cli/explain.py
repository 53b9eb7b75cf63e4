"""The `explain` command, which shows where each backend value comes from."""

from typing import Any

import yaml

from nemo_rl_moe.checks import explain as explanation
from nemo_rl_moe.cli.common import (
    AsJson,
    Overrides,
    RecipeName,
    print_json,
    readable_config,
    reporting,
)
from nemo_rl_moe.config.validation import show
from nemo_rl_moe.errors import inert
from nemo_rl_moe.redaction import scrub_document


def _line(prefix: str, entry: dict[str, Any]) -> str:
    return f"{prefix + show(entry['value']):58} {entry['origin']:9} {entry['source']}"


def explain(recipe: RecipeName, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Show the resolved recipe, and each backend value with its origin and what it overrode."""
    with reporting(as_json):
        document = scrub_document(explanation.explain(readable_config(recipe, overrides)))
    if as_json:
        print_json(document)
        return
    print("# The resolved recipe")
    print(yaml.safe_dump(document["recipe"], sort_keys=False, allow_unicode=True))
    _print_values("Backend values", document["backend"])
    for role, backend in document.get("roles", {}).items():
        print()
        _print_values(f"Backend values of the {inert(role)}", backend)


def _print_values(title: str, backend: dict[str, Any]) -> None:
    print(f"# {title}")
    for name, entry in backend.items():
        key = entry["key"] or ""
        origin = f" ({key})" if key and ".megatron_cfg." not in key else ""
        print(_line(f"{name} = ", entry) + origin)
        for earlier in entry["overrode"]:
            print(_line("    overrode ", earlier))
