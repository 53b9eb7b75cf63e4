"""The agent of quickstart-agent: an ordinary tool loop on the `openai` client."""

import json
import zlib
from typing import Any

from openai import OpenAI

TOOL = {"name": "look_up", "description": "Give the secret digit that is kept under a key."}
# A new client loads the system's certificates, which takes longer than a whole episode here.
# So each episode copies this one, with its own address and key.
CLIENT = OpenAI(base_url="http://127.0.0.1", api_key="unused")


def look_up(row: dict[str, Any], key: str) -> str:
    return str(zlib.crc32((row["input"] + key).encode()) % 10)


def play(row: dict[str, Any], base_url: str, api_key: str) -> float:
    """For `123=`, the model must call the tool with `3=`, and then repeat the result."""
    create = CLIENT.with_options(base_url=base_url, api_key=api_key).chat.completions.create
    request = {"model": "policy", "tools": [{"type": "function", "function": TOOL}]}
    messages = [{"role": "user", "content": row["input"]}]

    reply = create(messages=messages, **request).choices[0].message
    if not reply.tool_calls:
        return 0.0
    call = reply.tool_calls[0]
    key = json.loads(call.function.arguments)["key"]
    secret = look_up(row, key)
    messages += [reply, {"role": "tool", "tool_call_id": call.id, "content": secret}]

    answer = create(messages=messages, max_tokens=1, **request).choices[0].message.content
    return 0.2 + 0.4 * (key == row["input"][2]) + 0.4 * (answer == secret)
