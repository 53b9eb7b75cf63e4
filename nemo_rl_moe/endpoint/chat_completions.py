"""OpenAI's `POST /v1/chat/completions`."""

import time
from typing import Annotated

from pydantic import Field

from nemo_rl_moe.endpoint.protocol import Body, Json, Reply, TokenLimit, TurnRequest, event

_StopString = Annotated[str, Field(max_length=256)]


class ChatCompletion(Body):
    """A request for a chat completion."""

    messages: Annotated[list[Json], Field(min_length=1)]
    max_tokens: TokenLimit = None
    max_completion_tokens: TokenLimit = None
    stop: Annotated[list[_StopString], Field(max_length=16)] | _StopString | None = None
    stream_options: Json | None = None

    def request(self) -> TurnRequest:
        stop = self.stop if isinstance(self.stop, list) else [self.stop]
        max_tokens = self.max_completion_tokens or self.max_tokens
        return TurnRequest(self.messages, self.schemas(), max_tokens, tuple(filter(None, stop)))

    def answer(self, reply: Reply, model: str) -> Json:
        choice = {"index": 0, "message": reply.message, "finish_reason": _finish_reason(reply)}
        head = _head(reply, model, "chat.completion")
        return head | {"choices": [choice], "usage": _usage(reply)}

    def events(self, reply: Reply, model: str) -> list[str]:
        head, delta = _head(reply, model, "chat.completion.chunk"), reply.message
        if reply.calls:
            delta["tool_calls"] = [{"index": n, **call} for n, call in enumerate(reply.calls)]
        chunks = [
            head | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]},
            head | {"choices": [{"index": 0, "delta": {}, "finish_reason": _finish_reason(reply)}]},
        ]
        if (self.stream_options or {}).get("include_usage"):
            chunks.append(head | {"choices": [], "usage": _usage(reply)})
        return [*map(event, chunks), "data: [DONE]\n\n"]


def _head(reply: Reply, model: str, kind: str) -> Json:
    return {
        "id": f"chatcmpl-{reply.id}",
        "object": kind,
        "created": int(time.time()),
        "model": model,
    }


def _finish_reason(reply: Reply) -> str:
    return "tool_calls" if reply.calls else "length" if reply.is_cut else "stop"


def _usage(reply: Reply) -> Json:
    return {
        "prompt_tokens": reply.prompt_tokens,
        "completion_tokens": reply.completion_tokens,
        "total_tokens": reply.prompt_tokens + reply.completion_tokens,
    }
