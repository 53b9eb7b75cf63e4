"""Time Granite's rollouts on GSM8K with and without drafts, in turn, and compare their tokens."""

import argparse
import copy
import os
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from bench_moe_layer import positive
from bench_vs_trl import gsm8k_rows

from nemo_rl_moe.config.loading import read_recipe
from nemo_rl_moe.policy.worker import Worker
from nemo_rl_moe.trainer.prepare import prepare
from nemo_rl_moe.types import RankInfo, Request, Sampling, TimeSlice

PROMPTS, SAMPLES = 2, 8


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--tokens", type=positive, default=192, help="the most in a completion")
    parser.add_argument("--drafts", type=positive, nargs="+", default=[1, 3])
    parser.add_argument("--rounds", type=positive, default=2, help="each with new prompts")
    args = parser.parse_intermixed_args()
    os.environ.update(GLOO_SOCKET_IFNAME="lo", THP_MEM_ALLOC_ENABLE="1")
    stated = [
        "policy.precision=bfloat16",
        "policy.max_total_sequence_length=512",
        f"policy.generation.max_new_tokens={args.tokens}",
    ]
    run = prepare(read_recipe("grpo-granite-1b-a400m-arithmetic", stated + args.overrides), False)
    questions = [row["question"] for row in gsm8k_rows(None, PROMPTS * args.rounds)]
    chats = [[{"role": "user", "content": text}] for text in questions]
    prompts = run.chat_format.hf.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    requests = [
        Request(np.array(prompt, np.int32), (index,), range(SAMPLES))
        for index, prompt in enumerate(prompts)
    ]
    seconds = dict.fromkeys([0, *args.drafts], 0.0)
    tokens: dict[int, list[list[int]]] = {most: [] for most in seconds}
    with tempfile.TemporaryDirectory() as folder:
        worker = Worker(run.spec, RankInfo(0, Path(folder, "store"), len(os.sched_getaffinity(0))))
        endless = TimeSlice(float("inf"), Sampling(), 0)
        worker.generate({0: replace(requests[0], max_tokens=2)}, endless)  # to warm up
        for first in range(0, len(requests), PROMPTS):
            for most in seconds:
                settings = copy.deepcopy(run.spec.settings)
                settings["policy"]["generation"]["mcore_generation_config"]["draft_tokens"] = most
                worker.model.spec = replace(run.spec, settings=settings)
                started = time.perf_counter()
                groups = worker.generate(
                    dict(enumerate(requests[first : first + PROMPTS])), endless
                )
                seconds[most] += time.perf_counter() - started
                tokens[most] += [
                    each.tokens.tolist() for group in groups.values() for each in group
                ]
    for most, spent in seconds.items():
        same = "the same tokens" if tokens[most] == tokens[0] else "OTHER TOKENS"
        print(f"draft_tokens {most}: {spent:.1f} s, {seconds[0] / spent:.2f}x the speed, {same}")
    return int(any(each != tokens[0] for each in tokens.values()))


if __name__ == "__main__":
    sys.exit(main())
