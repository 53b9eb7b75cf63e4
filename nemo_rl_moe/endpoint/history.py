"""Recognise the earlier replies in a request, which repeats its whole conversation each time.

An episode's messages form a tree. A message that comes again as it was written costs one
comparison, and only a new one is read and checked.
"""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field

from nemo_rl_moe.data.messages import USUAL_ROLES, as_messages
from nemo_rl_moe.endpoint.protocol import ApiError, Json, Reply, TurnRequest
from nemo_rl_moe.errors import InputError
from nemo_rl_moe.types import Message

_ROLES = ("developer", *USUAL_ROLES)
_KEYS = ("role", "content", "name", "tool_calls", "tool_call_id", "reasoning_content", "reasoning")


@dataclass(eq=False)
class Node:
    """A message after all the messages before it. A root stands for a list of tools."""

    digest: bytes  # of the tools and those messages, whatever the order in which requests came
    written: Json = field(default_factory=dict)  # as the client last wrote it
    children: dict[bytes, "Node"] = field(default_factory=dict)

    def child(self, written: Json, index: int = 0) -> "Node":
        """Find or add the node of the next message, which is number `index` in its request."""
        for known in self.children.values():
            if known.written == written:
                return known
        digest = _digest(self.digest, _identity(read_message(written, index)))
        child = self.children.setdefault(digest, Node(digest))
        child.written = written
        return child


class History:
    """The conversations of one episode."""

    def __init__(self) -> None:
        self.roots: dict[bytes, Node] = {}
        # By a reply's id: its conversation, without the instructions of the Responses API.
        self.conversations: dict[str, Sequence[Node]] = {}

    def path(self, request: TurnRequest) -> list[Node]:
        """The node of each of the request's messages."""
        messages = [{"role": "system", "content": request.instructions}] * bool(
            request.instructions
        )
        if request.previous_id:
            if request.previous_id not in self.conversations:
                message = "previous_response_id names no response of this episode."
                raise ApiError(message, "previous_response_id", "previous_response_not_found")
            messages += [node.written for node in self.conversations[request.previous_id]]
        digest = _digest(b"", request.tools)
        node, path = self.roots.setdefault(digest, Node(digest)), []
        for index, written in enumerate([*messages, *request.messages]):
            path.append(node := node.child(written, index))
        if not path:
            raise ApiError("The request has no message.", "input")
        return path

    def add_reply(self, request: TurnRequest, path: Sequence[Node], reply: Reply) -> Node:
        node = path[-1].child(reply.message)
        self.conversations[reply.id] = [*path[bool(request.instructions) :], node]
        return node


def read_message(written: Json, index: int = 0) -> Message:
    """Check a client's message, and put it in the form that chat templates take."""
    role, why = written.get("role"), ""
    if role not in _ROLES:
        why = f"has the role {role!r:.40}, which is not one of {', '.join(_ROLES)}"
    elif role != "assistant" and not isinstance(written.get("content"), str | list):
        why = "has no content that is a text or a list of parts"
    else:
        try:
            return as_messages([{key: written[key] for key in _KEYS if key in written}])[0]
        except InputError as error:
            why = str(error).removesuffix(" in message 1")
    raise ApiError(f"Message {index + 1} {why}.", "messages")


def _identity(message: Message) -> object:
    """What makes two messages the same. Clients drop a reply's reasoning, or strip its text."""
    if message["role"] != "assistant":
        return message["role"], message["content"], message.get("tool_call_id")
    functions = (call["function"] for call in message.get("tool_calls", ()))
    calls = [(function.get("name"), function["arguments"]) for function in functions]
    return message["role"], message["content"].strip(), calls


def _digest(before: bytes, value: object) -> bytes:
    content = json.dumps(value, sort_keys=True).encode()
    return hashlib.blake2b(before + content, digest_size=16).digest()
