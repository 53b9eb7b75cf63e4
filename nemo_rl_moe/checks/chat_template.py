"""A recipe's chat template as text, found without Transformers."""

import contextlib
import os
from pathlib import Path

from nemo_rl_moe.config.text import decode
from nemo_rl_moe.errors import InputError
from nemo_rl_moe.models.source import has_built_in_shape, hub_file, is_hub_name, read_json_object
from nemo_rl_moe.spec.plan import MODEL_KEY, Plan

_KEY = "policy.tokenizer.chat_template"


def chat_template_text(plan: Plan) -> str:
    """The template, or nothing where there is none or it cannot be read here.

    Loading the tokenizer reports any fault.
    """
    stated = plan.get(_KEY) or ""
    if stated.lower() != "default":
        return _text(plan.recipe.find_file(_KEY)) if stated.endswith(".jinja") else stated
    if (name := plan.get("policy.tokenizer.name")) in (None, plan.get(MODEL_KEY)):
        name = plan.folder or plan.get(MODEL_KEY)
    if not name or not plan.source:
        return ""
    if config := _file(name, "tokenizer_config.json"):
        with contextlib.suppress(InputError):
            inside = str(read_json_object(config).get("chat_template") or "")
            return _text(_file(name, "chat_template.jinja")) or inside
    return _text(_file(name, "chat_template.jinja")) if not is_hub_name(name) else ""


def _file(name: str, file: str) -> Path | None:
    if not is_hub_name(name):
        return path if os.path.isfile(path := Path(os.path.expanduser(name)) / file) else None
    if has_built_in_shape(name):
        # Such a model is checked without the network; `train` looks again once it has the files.
        return None
    try:
        return hub_file(name, file)
    except InputError:
        return None


def _text(path: Path | None) -> str:
    try:
        return decode(path.read_bytes()) if path else ""
    except (OSError, UnicodeError):
        return ""
