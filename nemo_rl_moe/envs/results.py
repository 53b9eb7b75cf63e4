"""Convert a tool's or an environment's result to plain values, inside its own process."""

import json
import math
from typing import Any

from nemo_rl_moe.usercode.loading import InvalidUserCode, quoted


def as_text(value: Any) -> str:
    """Convert a value to valid UTF-8 text. Anything but a string is serialised as JSON."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return text.encode(errors="replace").decode()


def content(value: Any) -> str:
    """Convert what a TRL environment returns, which may be a list of content blocks."""
    blocks = value if isinstance(value, list) else []
    if not (blocks and all(isinstance(each, dict) for each in blocks)):
        return as_text(value)
    if any(each.get("type") == "image" for each in blocks):
        raise InvalidUserCode("it returned an image, and models with vision are not built")
    if all(each.keys() == {"type", "text"} and each["type"] == "text" for each in blocks):
        return as_text("".join(each["text"] for each in blocks))
    return as_text(value)


def first_observation(value: Any) -> str:
    return "" if value is None else as_text(value)


def first_content(value: Any) -> str:
    return "" if value is None else content(value)


def transition(value: Any) -> tuple[str, float, bool]:
    match value:
        case (observation, reward, done) if hasattr(reward, "__float__") and math.isfinite(reward):
            return first_observation(observation), float(reward), bool(done)
    raise InvalidUserCode(
        f"step returned {quoted(value)}, and not (observation, a finite reward, done)"
    )


def nothing(_value: Any) -> None:
    """Discard the result of an environment's `close`."""
