"""Play many episodes of an agent at once, and measure the CPU time that the endpoint gives a turn.

The agent uses the `openai` client, with Qwen3's chat template and one tool call in each turn. A
script stands in for the model and takes no time, so all the CPU time of this process is the
endpoint's. It answers no first turn until every episode is waiting for one.
"""

import argparse
import json
import sys
import tempfile
import time
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import openai

TOOLS = [{"type": "function", "function": {"name": "look_up", "description": "Look a key up."}}]
CALL = '<tool_call>\n{{"name": "look_up", "arguments": {{"key": {}}}}}\n</tool_call><|im_end|>'
TOKENS_A_TURN = 400  # at most, with a token for each byte


def follow_up(reply: Any, key: int) -> list[Any]:
    """The messages that continue a reply, which must be the one meant for this episode."""
    (call,) = reply.tool_calls
    assert json.loads(call.function.arguments) == {"key": key}
    return [reply, {"role": "tool", "tool_call_id": call.id, "content": "A result. " * 20}]


def plain_agent(row: dict[str, Any], base_url: str, api_key: str) -> float:
    messages = [{"role": "user", "content": row["input"]}]
    with openai.OpenAI(base_url=base_url, api_key=api_key) as client:
        for _ in range(row["turns"]):
            answer = client.chat.completions.create(model="m", messages=messages, tools=TOOLS)
            messages += follow_up(answer.choices[0].message, row["key"])
    return 1.0


async def async_agent(row: dict[str, Any], base_url: str, api_key: str) -> float:
    messages = [{"role": "user", "content": row["input"]}]
    async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        for _ in range(row["turns"]):
            answer = await client.chat.completions.create(model="m", messages=messages, tools=TOOLS)
            messages += follow_up(answer.choices[0].message, row["key"])
    return 1.0


class Script:
    """An engine whose turn for prompt number `n` is a call with the key `n`."""

    replicas = 1

    def __init__(self, turns: list[Any], episodes: int) -> None:
        self.turns, self.episodes = turns, episodes
        self.held: list[tuple[Future[Any], Any]] = []
        self.most_at_once = 0

    def send(self, replica: int, sampling: Any, request: Any) -> Future[Any]:
        future: Future[Any] = Future()
        self.held.append((future, [self.turns[request.stream[3]] for _ in request.samples]))
        self.most_at_once = max(self.most_at_once, len(self.held))
        if self.most_at_once == self.episodes or not request.samples:
            held, self.held = self.held, []
            for each, turns in held:
                each.set_result(turns)
        return future

    def work(self) -> bool:
        return False


def measure(agent: str, turns: int, options: argparse.Namespace, folder: Path) -> dict[str, Any]:
    import numpy as np

    from nemo_rl_moe.config.loading import read_recipe
    from nemo_rl_moe.rollout.collector import Tally
    from nemo_rl_moe.trainer.collectors import open_collectors
    from nemo_rl_moe.trainer.prepare import prepare
    from nemo_rl_moe.types import Episode
    from tests.support.chats import on_rows
    from tests.support.published_templates import PUBLISHED

    rows = [{"input": f"Task {n}.", "key": n, "turns": turns} for n in range(options.prompts)]
    overrides = [
        *PUBLISHED["qwen3"].save(folder),
        *on_rows(folder, rows, agent=f"{__file__}:{agent}_agent"),
        "data.shuffle=false",
        f"grpo.num_prompts_per_step={options.prompts}",
        f"grpo.num_generations_per_prompt={options.generations}",
        "grpo.val_period=null",
        "grpo.val_at_end=null",
        f"policy.max_total_sequence_length={1000 + turns * TOKENS_A_TURN}",
    ]
    run, episodes = prepare(read_recipe("quickstart", overrides)), len(rows) * options.generations
    calls = [np.array(run.chat_format.hf.encode(CALL.format(row["key"])), np.int32) for row in rows]
    sampled = [Episode.sampled(each, np.zeros(len(each), np.float32), False) for each in calls]
    engine, prompts = Script(sampled, episodes), run.prompts.draw(len(rows))
    with open_collectors(run) as collector:
        started, cpu_before = time.perf_counter(), time.process_time()
        groups = collector(engine, {}).groups(prompts, 1, 0, Tally())
        seconds, cpu = time.perf_counter() - started, time.process_time() - cpu_before
    whole = sum(
        reward == 1 and np.array_equal(episode.tokens[episode.loss_mask], np.tile(call, turns))
        for group, call in zip(groups, calls, strict=True)
        for episode, reward in zip(group.episodes, group.rewards, strict=True)
    )
    return {
        "agent": agent,
        "turns": turns,
        "at_once": engine.most_at_once,
        "lost": episodes - int(whole),
        "cpu_ms_a_turn": 1000 * cpu / (episodes * turns),
        "seconds": seconds,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=int, default=125)
    parser.add_argument("--generations", type=int, default=8)
    parser.add_argument("--turns", type=int, nargs="+", default=[4], help="of an episode")
    parser.add_argument(
        "--agents", nargs="+", choices=["plain", "async"], default=["plain", "async"]
    )
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    sys.path.insert(0, str(Path(__file__).parents[1]))  # for the tests' published templates

    with tempfile.TemporaryDirectory() as folder:
        found = [
            measure(agent, turns, options, Path(folder))
            for agent in options.agents
            for turns in options.turns
        ]
    if options.json:
        print(json.dumps(found))
        return
    print(f"{'agent':6}{'turns':>6}{'at once':>9}{'lost':>6}{'CPU ms a turn':>15}{'seconds':>9}")
    for each in found:
        print(
            "{agent:6}{turns:6}{at_once:9}{lost:6}{cpu_ms_a_turn:15.2f}{seconds:9.1f}".format(
                **each
            )
        )


if __name__ == "__main__":
    main()
