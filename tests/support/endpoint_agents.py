"""Agents on the `openai` client. They talk only to the address that they are given."""

import asyncio
import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai

from tests.support import agents

CLIENT = openai.OpenAI(base_url="http://127.0.0.1", api_key="unused", max_retries=0)


def schema(name, description, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


# What Transformers makes of the functions of those names, which our own tool loop shows the model.
ADD = schema(
    "add",
    "Add two numbers.",
    a={"type": "integer", "description": "The first."},
    b={"type": "integer", "description": "The second."},
)
ADD["function"]["return"] = {"type": "integer"}
LOOK_UP = schema("look_up", "Repeat a key three times.", key={"type": "string"})


def user(text):
    return {"role": "user", "content": text}


def chat_at(base_url, api_key):
    create = CLIENT.with_options(base_url=base_url, api_key=api_key).chat.completions.create
    return lambda *messages, **more: create(model="m", messages=messages, **more).choices[0].message


def tool_loop(row, base_url, api_key):
    """It knows of no limit, and leaves the reward to the source."""
    chat, messages = chat_at(base_url, api_key), [user(row["input"])]
    while (reply := chat(*messages, tools=[ADD if row["input"] == "Hi" else LOOK_UP])).tool_calls:
        messages.append(reply)
        for call in reversed(reply.tool_calls):
            result = getattr(agents, call.function.name)(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": str(result)})


def branching(row, base_url, api_key):
    """It retries, asks two sub-agents in a random order, continues a reply, and rewrites that."""
    chat, question = chat_at(base_url, api_key), user(row["input"])
    client = CLIENT.with_options(base_url=base_url, api_key=api_key)
    first, again = chat(question), chat(question, max_tokens=2)

    def sub_agent(name):
        time.sleep(os.urandom(1)[0] / 1e4)
        messages = [{"role": "system", "content": name}, question]
        answer = client.chat.completions.create(model="m", messages=messages, stop=["3", "55"])
        text = answer.choices[0].message.content
        # The engine has stopped with the string, as a token has at least one character.
        assert "3" not in text and answer.usage.completion_tokens <= len(text) + 2
        return text

    with ThreadPoolExecutor() as threads:
        hints = list(threads.map(sub_agent, "89"))
    texts = [first.content, again.content, *hints]
    texts.append(chat(question, first, user("1=")).content)
    texts.append(chat(question, first, user("2=")).content)
    texts.append(chat(question, {"role": "assistant", "content": "0"}, user("1=")).content)
    return sum("".join(texts).encode()) % 5 / 4


def obedient(row, base_url, api_key):
    """It does what the model's first reply says."""
    chat = chat_at(base_url, api_key)
    match (order := chat(user(row["input"])).content).split():
        case ["return", value]:
            return json.loads(value)
        case ["work"]:  # for longer than its timeout, but never that long at a stretch
            for _ in range(3):
                time.sleep(0.5)
                chat(user("More."))
        case ["overflow"]:
            chat(user("x" * 1000))
        case ["wrap", how]:
            try:
                chat(user("x" * 1000))
            except openai.BadRequestError as error:
                if how == "cause":
                    raise RuntimeError("no more attempts") from error
                if how == "group":
                    raise ExceptionGroup("tasks", [error]) from None
                return {}["a fault in the handler"]
        case ["mistype"]:
            chat_at(base_url, "wrong")(user("Hi"))
        case ["recover"]:
            try:
                chat(user("x" * 1000))
            except openai.BadRequestError:
                chat(user("Shorter."))
        case ["alarm"]:
            signal.signal(signal.SIGALRM, signal.SIG_IGN)
        case ["move"]:
            os.chdir("/")
        case ["keep", path]:
            Path(path).write_text(json.dumps([base_url, api_key, dict(os.environ)]))
        case _:
            agents.misbehave(order)
    return 0.5


async def with_a_global_key(row, base_url, api_key):
    os.environ["OPENAI_API_KEY"] = api_key
    await asyncio.sleep(0.2)  # another episode in this process now replaces it
    async with openai.AsyncOpenAI(base_url=base_url) as client:
        answer = await client.chat.completions.create(model="m", messages=[user(row["input"])])
    return float(answer.choices[0].message.content)


def in_another_order(task, api_key, base_url):
    return obedient(task, base_url, api_key)


async def with_keywords(*, base_url, api_key, row):
    return await asyncio.to_thread(obedient, row, base_url, api_key)


def silent(row, base_url, api_key):
    return 1.0
