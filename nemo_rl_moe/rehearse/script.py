"""What a rehearsal runs in the place of the user's reward, tools, environment and agent."""

import json
import zlib
from collections.abc import Mapping
from contextlib import closing
from http.client import HTTPConnection
from typing import Any
from urllib.parse import urlsplit

LONGEST_OBSERVATION = 3  # in tokens, each of which is a digit
_PADDING = "1234567" * 18  # with a drill's question, as long as the longer prompt


def checksum(prompt: str, completion: str, _row: Any) -> float:
    """A number in [0, 1) that differs between completions, so that every group has a gradient."""
    return zlib.crc32((prompt + completion).encode()) / 2**32


def _observation(action: str) -> str:
    """Digits whose number and values follow from the action."""
    number = zlib.crc32(action.encode())
    return str(number)[-1 - number % LONGEST_OBSERVATION :]


class Environment:
    """Its observations and its episodes differ in length, and depend only on the model's turns."""

    def reset(self, row: Mapping[str, Any]) -> None:
        self.question = row["input"]

    def step(self, action: str) -> tuple[str, float, bool]:
        reward = checksum(self.question, action, None)
        return _observation(action), reward, reward < 0.25


def agent(row: Mapping[str, Any], base_url: str, api_key: str) -> None:
    """Take a turn, and continue it in two ways, so that the episode branches."""

    def reply(*texts: str) -> str:
        roles = ("user", "assistant", "user")
        messages = [{"role": r, "content": text} for r, text in zip(roles, texts, strict=False)]
        url, body = urlsplit(base_url), json.dumps({"model": "policy", "messages": messages})
        headers = {"Authorization": f"Bearer {api_key}", "Content-Type": "application/json"}
        with closing(HTTPConnection(url.netloc)) as connection:
            connection.request("POST", f"{url.path}/chat/completions", body, headers)
            answer = json.load(connection.getresponse())
        if "error" in answer:
            raise RuntimeError(answer["error"])
        return answer["choices"][0]["message"]["content"] or ""

    first = reply(question := _PADDING + row["input"])
    for attempt in "12":
        reply(question, first, _observation(first + attempt))
