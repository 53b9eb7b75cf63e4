"""The agent of quickstart-agent: an ordinary tool loop on the `openai` client."""

import zlib
from typing import Any

from openai import OpenAI

TOOLS = [{"type": "function", "function": {"name": "look_up", "description": "Give the secret."}}]
# A new client loads the system's certificates, which takes longer than a whole episode here.
# So each episode copies this one, with its own address and key.
CLIENT = OpenAI(base_url="http://127.0.0.1", api_key="unused")


def play(row: dict[str, Any], base_url: str, api_key: str) -> float:
    """The random model has only digits and `=`, with which it calls the tool."""
    create = CLIENT.with_options(base_url=base_url, api_key=api_key).chat.completions.create
    messages = [{"role": "user", "content": row["input"]}]
    reply = create(model="policy", messages=messages, tools=TOOLS).choices[0].message
    if not reply.tool_calls:
        return 0.0

    secret = str(zlib.crc32(row["input"].encode()) % 5)
    messages += [reply, {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": secret}]
    reply = create(model="policy", messages=messages, tools=TOOLS).choices[0].message
    return 1.0 if reply.content == secret else 0.2
