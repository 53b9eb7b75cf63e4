"""The request, the reply and the error that both of OpenAI's APIs are translated to and from."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from nemo_rl_moe.types import Message

Json = dict[str, Any]
TokenLimit = Annotated[int, Field(ge=1)] | None

# Parameters that say nothing about what the model should write.
_BOOKKEEPING = (
    *("model", "user", "metadata", "store", "service_tier", "safety_identifier"),
    *("stream_options", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
)
# Values that ask for what happens anyway, as do null, false, 0 and anything empty.
_USUAL = {
    "n": 1,
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "response_format": {"type": "text"},
    "text": {"format": {"type": "text"}},
    "truncation": "disabled",
}
_NOT_USUAL_WHEN_FALSE = ("temperature", "top_p", "seed", "parallel_tool_calls")


class ApiError(Exception):
    """A refusal, which the client gets in OpenAI's form."""

    def __init__(
        self, message: str, param: str | None = None, code: str | None = None, status: int = 400
    ) -> None:
        super().__init__(message)
        self.param, self.code, self.status = param, code, status

    @classmethod
    def bad_key(cls) -> "ApiError":
        message = "The API key is wrong, or its episode has ended."
        return cls(message, code="invalid_api_key", status=401)

    def document(self) -> Json:
        error = {"message": str(self), "type": "invalid_request_error"}
        return {"error": error | {"param": self.param, "code": self.code}}


@dataclass(frozen=True)
class TurnRequest:
    """A request for the model's next turn. Messages and tools have the form of chat completions."""

    messages: Sequence[Json]  # as the client wrote them, and not yet checked
    tools: Sequence[Json] = ()
    max_tokens: int | None = None
    stop_strings: tuple[str, ...] = ()
    # The Responses API's: a first system message, and the reply whose conversation follows it.
    instructions: str | None = None
    previous_id: str | None = None


@dataclass(frozen=True)
class Reply:
    """A sampled turn, as the client gets it."""

    id: str
    content: str
    reasoning: str
    calls: Sequence[Json]  # in the form of chat completions
    is_cut: bool  # by a limit on its tokens
    prompt_tokens: int
    completion_tokens: int

    @property
    def message(self) -> Message:
        message: Message = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.calls:
            message |= {"content": self.content or None, "tool_calls": list(self.calls)}
        return message


class Body(BaseModel):
    """The body of a request. Each API's subclass declares the parameters that it honours."""

    model_config = ConfigDict(extra="allow", strict=True)

    tools: list[Json] | None = None
    stream: bool | None = None

    @classmethod
    def read(cls, content: bytes) -> Self:
        try:
            return cls.model_validate_json(content)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            param = str(first["loc"][0]) if first["loc"] else None
            raise ApiError(f"{param or 'The request'} is invalid: {first['msg']}.", param) from None

    def request(self) -> TurnRequest:
        raise NotImplementedError

    def answer(self, reply: Reply, model: str) -> Json:
        raise NotImplementedError

    def events(self, reply: Reply, model: str) -> list[str]:
        """The answer as server-sent events, for a request that asks for a stream."""
        raise NotImplementedError

    def ignored(self) -> Json:
        """The parameters that ask for something which is not done."""
        asked = {
            name: value
            for name, value in (self.model_extra or {}).items()
            if (value or (value is not None and name in _NOT_USUAL_WHEN_FALSE))
            and name not in _BOOKKEEPING
            and value != _USUAL.get(name)
        }
        is_strict = any(_function_of(tool).get("strict") for tool in self.tools or ())
        return asked | ({"tools[].strict": True} if is_strict else {})

    def schemas(self) -> list[Json]:
        """The tools as chat templates take them."""
        schemas = []
        for index, tool in enumerate(self.tools or ()):
            function = {
                key: value
                for key, value in _function_of(tool).items()
                if value is not None and key not in ("type", "strict")
            }
            is_function = tool.get("type") == "function" and isinstance(function.get("name"), str)
            if not (is_function and isinstance(function.get("parameters", {}), dict)):
                message = "must be a function with a name, whose parameters are a JSON schema"
                raise ApiError(f"tools[{index}] {message}. No other tool is served.", "tools")
            schemas.append({"type": "function", "function": function})
        return schemas


def _function_of(tool: Json) -> Json:
    """A tool's schema, which chat completions wrap and the Responses API does not."""
    return tool["function"] if isinstance(tool.get("function"), dict) else tool


def event(data: Mapping[str, Any], name: str = "") -> str:
    return f"event: {name}\n" * bool(name) + f"data: {json.dumps(data)}\n\n"
