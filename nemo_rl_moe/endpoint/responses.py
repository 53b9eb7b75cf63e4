"""OpenAI's `POST /v1/responses`, with text, reasoning and function calls."""

import time
from collections.abc import Iterator
from typing import Any, Literal

from nemo_rl_moe.endpoint.protocol import (
    ApiError,
    Body,
    Json,
    Reply,
    TokenLimit,
    TurnRequest,
    event,
)

_ID_PREFIX = "resp_"


class Response(Body):
    """A request for a response."""

    input: list[Json] | str
    instructions: str | None = None
    max_output_tokens: TokenLimit = None
    previous_response_id: str | None = None
    # These need what OpenAI keeps on its servers. To ignore one would drop part of the prompt.
    conversation: None = None
    prompt: None = None
    background: Literal[False] | None = None

    def request(self) -> TurnRequest:
        written = self.input
        items = [{"role": "user", "content": written}] if isinstance(written, str) else written
        previous = self.previous_response_id
        return TurnRequest(
            _messages(items),
            self.schemas(),
            self.max_output_tokens,
            instructions=self.instructions,
            previous_id=previous and previous.removeprefix(_ID_PREFIX),
        )

    def answer(self, reply: Reply, model: str) -> Json:
        # Frameworks raise an error for an incomplete response. If the recipe's limit caused one,
        # the episodes that write too much would be unscored, and nothing would discourage them.
        is_incomplete = reply.is_cut and reply.completion_tokens == self.max_output_tokens
        return {
            "id": _ID_PREFIX + reply.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "incomplete" if is_incomplete else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_incomplete else None,
            "output": list(_items(reply)),
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": self.tools or [],
            "usage": {
                "input_tokens": reply.prompt_tokens,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": reply.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": reply.prompt_tokens + reply.completion_tokens,
            },
        }

    def events(self, reply: Reply, model: str) -> list[str]:
        whole = self.answer(reply, model)
        empty: Json = {
            "status": "in_progress",
            "output": [],
            "usage": None,
            "incomplete_details": None,
        }
        steps = [
            ("created", {"response": whole | empty}),
            *(step for at, item in enumerate(whole["output"]) for step in _item_events(at, item)),
            (whole["status"], {"response": whole}),
        ]
        return [
            event({"type": f"response.{kind}", "sequence_number": n, **data}, f"response.{kind}")
            for n, (kind, data) in enumerate(steps)
        ]


def _messages(items: list[Json]) -> list[Json]:
    """Convert items to messages. A turn's reasoning, text and calls make one message."""
    messages: list[Json] = []

    def assistants_turn(*without: str) -> Json:
        """The last message, if it is the assistant's and lacks these parts, or else a new one."""
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or any(part in last for part in without):
            messages.append({"role": "assistant"})
        return messages[-1]

    for index, item in enumerate(items):
        match item.get("type") or "message":
            case "reasoning":
                turn = assistants_turn("reasoning_content", "content", "tool_calls")
                turn["reasoning_content"] = _text_of(item.get("content") or item.get("summary"))
            case "message" if item.get("role") == "assistant":
                assistants_turn("content", "tool_calls")["content"] = item.get("content")
            case "message":
                messages.append({"role": item.get("role"), "content": item.get("content")})
            case "function_call":
                function = {"name": item.get("name"), "arguments": item.get("arguments")}
                call = {"id": item.get("call_id"), "type": "function", "function": function}
                assistants_turn().setdefault("tool_calls", []).append(call)
            case "function_call_output":
                result = {"tool_call_id": item.get("call_id"), "content": item.get("output")}
                messages.append({"role": "tool", **result})
            case other:
                served = "messages, reasoning, function calls and their outputs"
                raise ApiError(
                    f"input[{index}] is a {other!r:.60}; only {served} are served.", "input"
                )
    return messages


def _text_of(parts: Any) -> str:
    parts = parts if isinstance(parts, list) else []
    return "".join(str(part.get("text") or "") for part in parts if isinstance(part, dict))


def _items(reply: Reply) -> Iterator[Json]:
    if reply.reasoning:
        content = [{"type": "reasoning_text", "text": reply.reasoning}]
        yield {"type": "reasoning", "id": f"rs_{reply.id}", "summary": [], "content": content}
    if reply.content or not reply.calls:
        yield {
            "type": "message",
            "id": f"msg_{reply.id}",
            "role": "assistant",
            "status": "incomplete" if reply.is_cut else "completed",
            "content": [{"type": "output_text", "text": reply.content, "annotations": []}],
        }
    for call in reply.calls:
        ids = {"id": f"fc_{call['id']}", "call_id": call["id"]}
        yield {"type": "function_call", **ids, **call["function"], "status": "completed"}


def _item_events(index: int, item: Json) -> Iterator[tuple[str, Json]]:
    """The events that stream one output item, each as its kind and its data."""
    place = {"output_index": index, "item_id": item["id"]}
    if item["type"] == "function_call":
        yield "output_item.added", {"output_index": index, "item": item | {"arguments": ""}}
        yield "function_call_arguments.delta", place | {"delta": item["arguments"]}
        yield "function_call_arguments.done", place | {"arguments": item["arguments"]}
    else:
        (part,), place = item["content"], place | {"content_index": 0}
        yield "output_item.added", {"output_index": index, "item": item | {"content": []}}
        yield "content_part.added", place | {"part": part | {"text": ""}}
        yield f"{part['type']}.delta", place | {"delta": part["text"], "logprobs": []}
        yield f"{part['type']}.done", place | {"text": part["text"], "logprobs": []}
        yield "content_part.done", place | {"part": part}
    yield "output_item.done", {"output_index": index, "item": item}
