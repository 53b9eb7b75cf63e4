"""Time the built-in engine and vLLM's CPU build, in turn, on the same weights, prompts and cores.

Needs `make vllm` and NEMO_RL_MOE_VLLM_PYTHON; docs/performance.md has the method and the results.
"""

import argparse
import ctypes.util
import json
import math
import os
import random
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
from bench_moe_layer import positive
from bench_vs_trl import GRANITE, read_bandwidth

from nemo_rl_moe.cluster.actors import open_cluster
from nemo_rl_moe.cluster.workers import WorkerGroup
from nemo_rl_moe.config.loading import LoadedRecipe, read_recipe
from nemo_rl_moe.errors import InputError
from nemo_rl_moe.trainer.engines import open_engine
from nemo_rl_moe.trainer.prepare import prepare
from nemo_rl_moe.types import Request, Sampling, TimeSlice

PROMPTS, SAMPLES = 2, 8
PACKAGES = {"tcmalloc": "Debian's libtcmalloc-minimal4", "iomp": "intel-openmp beside vLLM"}
QUESTION = (
    "A baker makes {} rolls an hour and sells {} of them. How many are left after {} hours? "
    "Think step by step."
)


def preloaded(names: list[str]) -> str:
    """Return vLLM's LD_PRELOAD, with the allocator and the OpenMP that it recommends."""
    if not (python := os.environ.get("NEMO_RL_MOE_VLLM_PYTHON")):
        raise InputError("Run `make vllm`, and set NEMO_RL_MOE_VLLM_PYTHON to its interpreter.")
    openmp = Path(python).absolute().parents[1] / "lib" / "libiomp5.so"
    found = {
        "tcmalloc": ctypes.util.find_library("tcmalloc_minimal"),
        "iomp": str(openmp) if openmp.is_file() else None,
    }
    for name in names:
        if not found[name]:
            raise InputError(f"{name} is missing. Install {PACKAGES[name]}, or change --preload.")
    return ":".join(found[name] for name in names)


def recipe_of(args: argparse.Namespace) -> LoadedRecipe:
    overrides = [
        f"policy.model_name={args.model}",
        f"policy.precision={args.precision}",
        "policy.max_total_sequence_length=512",
        "policy.generation.backend=vllm",
        "policy.generation.vllm_kwargs.enable_lora=false",  # merged, which is its fastest
        f"policy.generation.vllm_cfg.env_vars.LD_PRELOAD='{preloaded(args.preload)}'",
        "policy.generation.ignore_eos=true",
        f"policy.generation.max_new_tokens={args.tokens}",
    ]
    return read_recipe("grpo-granite-1b-a400m-arithmetic", [*overrides, *args.overrides])


def one_round(worker: Any, requests: list[Request], side: str) -> dict[str, float]:
    """In the worker, which holds the policy and has vLLM beside it."""
    from nemo_rl_moe.engines.builtin.backend import BuiltInBackend

    model, used = worker.model, []
    hook = model.gpt.register_forward_hook(
        lambda *_: used.append([router.chosen for router in model.routers])
    )
    engine = BuiltInBackend(worker) if side == "ours" else worker.engine
    started = time.perf_counter()
    groups = engine.step(dict(enumerate(requests)), TimeSlice(math.inf, Sampling(), 0)).values()
    seconds = time.perf_counter() - started
    hook.remove()
    expert = sum(weight[0].nbytes for weight in model.moe_layers[0].experts.parameters())
    others = sum(param.tensor.nbytes for param in model.sharded_params if not param.expert)
    read = sum(others + expert * sum(len(each.unique()) for each in layers) for layers in used)
    tokens = sum(len(episode.tokens) for group in groups for episode in group)
    return {"tokens_per_second": tokens / seconds, "bytes_per_second": read / seconds}


def measure(args: argparse.Namespace) -> dict[str, Any]:
    run, draw = prepare(recipe_of(args), training=False), random.Random(0).randrange
    rounds: dict[str, list[dict[str, float]]] = {"ours": [], "vllm": []}
    bandwidth = read_bandwidth()
    with open_cluster(1, "cpu") as cluster:
        workers = WorkerGroup(cluster.start(run.spec), run.spec)
        with open_engine(run, cluster, workers, allow_restart=sys.exit) as engine:
            engine.group.update_weights()
            for number in range(1 + args.rounds):  # new prompts each time, so that none is cached
                texts = [
                    QUESTION.format(draw(50, 99), draw(49), draw(2, 9)) for _ in range(PROMPTS)
                ]
                chats = [[{"role": "user", "content": text}] for text in texts]
                prompts = run.chat_format.hf.apply_chat_template(chats, add_generation_prompt=True)
                requests = [
                    Request(np.array(prompt, np.int32), (number, index), range(SAMPLES))
                    for index, prompt in enumerate(prompts["input_ids"])
                ]
                for side, results in rounds.items():
                    results += cluster.call(one_round, [(requests, side)])
    speeds = {side: [each["tokens_per_second"] for each in rounds[side][1:]] for side in rounds}
    bandwidth = max(bandwidth, read_bandwidth())
    read = statistics.median(each["bytes_per_second"] for each in rounds["ours"][1:])
    return {
        "tokens_per_second": {side: statistics.median(each) for side, each in speeds.items()},
        "speed_ups": np.divide(speeds["ours"], speeds["vllm"]).tolist(),
        "bandwidth": bandwidth,
        "share_of_bandwidth": read / bandwidth,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--precision", choices=["float32", "bfloat16"], default="bfloat16")
    parser.add_argument("--tokens", type=positive, default=64, help="of each completion")
    parser.add_argument("--rounds", type=positive, default=3, help="after one of warm-up")
    parser.add_argument(
        "--preload",
        nargs="*",
        choices=PACKAGES,
        default=list(PACKAGES),
        help="into vLLM; both by default, and neither if none is named",
    )
    parser.add_argument("--json", action="store_true")
    args = parser.parse_intermixed_args()
    try:
        found = measure(args)
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    speeds, ratios = found["tokens_per_second"], found["speed_ups"]
    text = (
        f"Tokens a second in {args.precision}: {speeds['ours']:.1f} ours, {speeds['vllm']:.1f} "
        f"vLLM's; {statistics.median(ratios):.2f}x, from {min(ratios):.2f} to {max(ratios):.2f}.\n"
        f"vLLM preloads {' and '.join(args.preload) or 'nothing'}.\n"
        f"Ours reads the weights at {found['share_of_bandwidth']:.0%} of the memory's "
        f"{found['bandwidth'] / 1e9:.1f} GB/s, prefill included."
    )
    print(json.dumps(found, indent=2) if args.json else text)
    return 0


if __name__ == "__main__":
    sys.exit(main())
