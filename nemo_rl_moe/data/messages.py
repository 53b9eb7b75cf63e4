"""A chat as data sets write it, turned into the messages that chat templates expect."""

from typing import Any

from nemo_rl_moe.data.rows import with_numbers
from nemo_rl_moe.errors import InputError
from nemo_rl_moe.types import Message

USUAL_ROLES = ("system", "user", "assistant", "tool")
_SHAREGPT_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "observation": "tool",
}


def as_messages(value: Any) -> list[Message]:
    """Normalise a chat. Raises InputError with a clause that follows the column's name."""
    if not (isinstance(value, list) and value and all(isinstance(each, dict) for each in value)):
        raise InputError("must be a text, or a list of messages with a role and a content")
    return list(map(_message, value))


def _message(written: dict[str, Any]) -> Message:
    # Parquet gives every message every key, and a template may ask only whether a key is there.
    message = {name: value for name, value in written.items() if value is not None}
    if "role" not in message and isinstance(speaker := message.pop("from", None), str):
        speaker = speaker.strip().lower()
        message |= {
            "role": _SHAREGPT_ROLES.get(speaker, speaker),
            "content": message.pop("value", None),
        }
    if isinstance(role := message.get("role"), str) and role.strip().lower() in USUAL_ROLES:
        message["role"] = role.strip().lower()
    content = message.pop("content", None)
    if content is None and message.get("role") == "assistant":  # it only calls a tool
        content = ""
    if isinstance(content, list):
        content = "".join(map(_text_of_part, content))
    if not isinstance(message.get("role"), str) or not isinstance(content, str):
        raise InputError("must be a text, or a list of messages with a role and a content")
    return with_numbers(message) | {"content": str(content)}


def _text_of_part(part: Any) -> str:
    if isinstance(part, str):
        return part
    kind = (part.get("type") or "text") if isinstance(part, dict) else type(part).__name__
    if kind not in ("text", "input_text", "output_text") or not isinstance(part.get("text"), str):
        raise InputError(
            f"has a part of type {kind} without a text, and only text models are built"
        )
    return part["text"]
