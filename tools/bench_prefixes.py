"""Time a training step on branching episodes, with shared prefixes and as separate rows."""

import argparse
import copy
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
from bench_moe_layer import positive

from nemo_rl_moe.config.loading import read_recipe
from nemo_rl_moe.policy.worker import Worker
from nemo_rl_moe.rollout.branching import EpisodeBuilder
from nemo_rl_moe.trainer.packing import share_step
from nemo_rl_moe.trainer.prepare import prepare
from nemo_rl_moe.types import Episode, RankInfo, TrainGroup

EPISODES, TURNS = 4, 4
# The lengths of an episode's pieces, in units of `--unit` tokens.
PROMPT, REPLY, OBSERVATION = 8, 2, 1


class Agent:
    """Plays an episode of random tokens. Each method is one way of calling the model."""

    def __init__(self, prompts: list[list[int]], draw: Callable[[int], list[int]]) -> None:
        (self.prompt, self.helper_prompt), self.draw = prompts, draw
        self.builder = EpisodeBuilder()

    def ask(self, context: list[int]) -> list[int]:
        reply = self.draw(REPLY)
        turn = Episode.sampled(np.array(reply, np.int32), np.zeros(len(reply), np.float32), False)
        self.builder.add(np.array(context, np.int32), turn)
        return reply

    def linear(self, history: list[int]) -> list[int]:
        return self.ask(history)

    def retries(self, history: list[int]) -> list[int]:
        """Throw away the first reply to each request."""
        self.ask(history)
        return self.ask(history)

    def rewrites(self, history: list[int]) -> list[int]:
        """Keep only the second half of each reply, as a template that drops reasoning does."""
        reply = self.ask(history)
        return reply[len(reply) // 2 :]

    def delegates(self, history: list[int]) -> list[int]:
        """Give a task to a sub-agent, which has a prompt of its own, in each turn."""
        self.ask(self.helper_prompt + self.draw(OBSERVATION))
        return self.ask(history)

    def episode(self, habit: str) -> Episode:
        history = list(self.prompt)
        for _ in range(TURNS):
            history += getattr(self, habit)(history) + self.draw(OBSERVATION)
        return self.builder.episode(truncated=False)


def group_of(habit: str, unit: int, vocabulary: int) -> TrainGroup:
    random = np.random.default_rng(0)

    def draw(units: int) -> list[int]:
        return random.integers(vocabulary, size=units * unit).tolist()

    prompts = [draw(PROMPT), draw(PROMPT)]
    episodes = [Agent(prompts, draw).episode(habit) for _ in range(EPISODES)]
    return TrainGroup(np.empty(0, np.int32), episodes, np.linspace(-1, 1, EPISODES).tolist())


def measure(worker: Worker, group: TrainGroup, repeats: int) -> dict[str, dict[str, float]]:
    """Take a step in each way in turn. The time includes packing."""
    seconds: dict[str, list[float]] = {"separate": [], "shared": []}
    found = {}
    for way in list(seconds) * repeats:
        settings = copy.deepcopy(worker.spec.settings)
        settings["policy"]["share_prompts"] = way == "shared"
        worker.model.spec = spec = replace(worker.spec, settings=settings)
        started = time.perf_counter()
        (share,) = share_step([group], spec)
        (report,) = worker.train([share], False)
        seconds[way].append(time.perf_counter() - started)
        found[way] = {
            "seconds": statistics.median(seconds[way]),
            "tokens": sum(microbatch.length for microbatch in share.trained),
            "grad_norm": report.grad_norm,
        }
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--unit", type=positive, default=16, help="tokens in an observation")
    parser.add_argument("--repeats", type=positive, default=3)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_intermixed_args()
    os.environ.update(GLOO_SOCKET_IFNAME="lo", THP_MEM_ALLOC_ENABLE="1")
    stated = [
        f"policy.model_name={args.model}",
        f"policy.max_total_sequence_length={32 * args.unit}",
        f"policy.sequence_packing.train_mb_tokens={128 * args.unit}",
        "cluster.gpus_per_node=1",
        "policy.megatron_cfg.expert_model_parallel_size=1",
        "policy.megatron_cfg.optimizer.lr=0",  # so that every step has the same weights
        "loss_fn.reference_policy_kl_penalty=0",
    ]
    spec = prepare(read_recipe("quickstart", stated + args.overrides)).spec
    with tempfile.TemporaryDirectory() as folder:
        worker = Worker(spec, RankInfo(0, Path(folder, "store"), len(os.sched_getaffinity(0))))
        measure(worker, group_of("linear", 1, spec.model.vocab_size), 1)  # to warm up
        results = {
            habit: measure(worker, group_of(habit, args.unit, spec.model.vocab_size), args.repeats)
            for habit in ("linear", "retries", "rewrites", "delegates")
        }
    if args.json:
        print(json.dumps(results))
        return 0
    print("| Agent | Tokens, separate | Shared | Seconds, separate | Shared | Saved | Grad norms |")
    print("|---" * 7 + "|")
    for habit, found in results.items():
        separate, shared = found.values()
        print(
            f"| {habit} | {separate['tokens']:,} | {shared['tokens']:,} "
            f"| {separate['seconds']:.2f} | {shared['seconds']:.2f} "
            f"| {1 - shared['seconds'] / separate['seconds']:.0%} "
            f"| {separate['grad_norm']:.6g}, {shared['grad_norm']:.6g} |"
        )
    return 0


if __name__ == "__main__":
    sys.exit(main())
