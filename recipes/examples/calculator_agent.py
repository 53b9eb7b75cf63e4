"""The agent of grpo-qwen3.5-35ba3b-4n8g-agent: a tool loop on the `openai` client."""

import json
from typing import Any

from calculator import calculate
from openai import AsyncOpenAI

SYSTEM = "Solve the problem, with the calculator where it helps. Put the answer in \\boxed{}."
EXPRESSION = {"type": "string", "description": "Numbers with + - * / and brackets."}
CALCULATE = {
    "name": "calculate",
    "description": "Work out an arithmetic expression.",
    "parameters": {
        "type": "object",
        "properties": {"expression": EXPRESSION},
        "required": ["expression"],
    },
}
CLIENT = AsyncOpenAI(base_url="http://127.0.0.1", api_key="unused")


def result_of(function: Any) -> str:
    if function.name != "calculate":
        return f"Error: there is no tool {function.name}."
    try:
        return str(calculate(**json.loads(function.arguments)))
    except Exception as error:  # the model is told, and may try again
        return f"Error: {error}"


async def solve(row: dict[str, Any], base_url: str, api_key: str) -> None:
    """It returns nothing, so the source's reward judges the last reply."""
    create = CLIENT.with_options(base_url=base_url, api_key=api_key).chat.completions.create
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": row["problem"]}]
    tools = [{"type": "function", "function": CALCULATE}]
    while True:  # until the model answers, or the endpoint says that the episode is at a limit
        reply = (await create(model="policy", messages=messages, tools=tools)).choices[0].message
        if not reply.tool_calls:
            return
        messages.append(reply)
        for call in reply.tool_calls:
            result = result_of(call.function)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
