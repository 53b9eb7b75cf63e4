"""Count the kernels, host syncs and collectives of a recipe's rank 0, on a simulated CUDA device.

The model has its true depth and layout, and narrow widths, and the built-in engine generates. With
--bytes, it also counts a full microbatch's memory traffic.
Exit status 1 means a violation of CUDA's or NCCL's rules.
"""

import argparse
import json
import os
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from nemo_rl_moe.checks.check import require_runnable
from nemo_rl_moe.config.loading import read_recipe
from nemo_rl_moe.errors import InputError
from nemo_rl_moe.policy.worker import Worker
from nemo_rl_moe.spec.batching import microbatch_tokens
from nemo_rl_moe.spec.policy_spec import PolicySpec, Schedule
from nemo_rl_moe.spec.resolved import ResolvedConfig
from nemo_rl_moe.trainer.model_files import model_folder
from nemo_rl_moe.trainer.packing import share_step
from nemo_rl_moe.types import Episode, RankInfo, Request, TimeSlice, TrainGroup, sampling_of

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from tests.support import simulated_cuda

KINDS = {"kernels": "kernel", "syncs": "sync", "collectives": "collective"}
PROMPT = np.arange(5, dtype=np.int32)
# The widths that --bytes divides, where a model has them.
WIDTHS = ["hidden_size", "vocab_size", "intermediate_size", "moe_intermediate_size", "head_dim"]
WIDTHS += ["q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"]
PRODUCTS_AND_ATTENTION = re.compile(r"mm_?(\.dtype)?$|_product$|attention")
Events = dict[str, Counter[str]]


def narrow_spec(name: str, overrides: list[str], divisor: int | None = None) -> PolicySpec:
    """The recipe with very narrow widths, or with its own divided by `divisor`."""
    recipe = read_recipe(
        name, [*overrides, "cluster.device=cuda", "policy.generation.backend=megatron"]
    )
    resolved, folder = ResolvedConfig.of(recipe), None
    require_runnable(resolved)
    if resolved.source is None:
        folder = str(model_folder(resolved, weights=False))
        require_runnable(resolved := ResolvedConfig.of(recipe, folder))
    mlp = 8 * max(resolved.layout.tp, resolved.layout.etp)
    widths = {"hidden_size": 32, "vocab_size": 512, "intermediate_size": 2 * mlp, "head_dim": 8}
    if resolved.fields.multi_latent_attention:
        widths |= {
            "kv_lora_rank": 16,
            "qk_nope_head_dim": 16,
            "qk_rope_head_dim": 8,
            "v_head_dim": 16,
        }
    optional = {"moe_intermediate_size": mlp, "q_lora_rank": 16}
    widths |= {key: width for key, width in optional.items() if resolved.source.config.get(key)}
    if divisor:
        own = resolved.source.config
        widths = {key: own[key] // divisor for key in WIDTHS if own.get(key)}
    resolved = ResolvedConfig.of(
        recipe.with_overrides([f"policy.hf_config_overrides={json.dumps(widths)}"]), folder
    )
    return replace(
        PolicySpec.of(resolved, None, Schedule("rollout", 10), frozenset()), longest_completion=1
    )


def generate(worker: Worker, tokens: int) -> None:
    spec = worker.model.spec = replace(worker.model.spec, longest_completion=tokens)
    requests = [Request(PROMPT, (index,), range(2)) for index in range(2)]
    sampling = sampling_of(spec.settings["policy"]["generation"])
    worker.generate(dict(enumerate(requests)), TimeSlice(float("inf"), sampling, 0))


def train(worker: Worker, microbatches: int, lengths: tuple[int, int] = (len(PROMPT), 3)) -> None:
    """Train on copies of a microbatch that has a prompt and two completions, of these lengths."""
    spec, routes = worker.model.spec, None
    prompt, tokens = (np.arange(n, dtype=np.int32) % spec.model.vocab_size for n in lengths)
    if spec.settings["policy"]["router_replay"]["enabled"] and spec.fields.num_moe_experts:
        shape = (len(prompt) + len(tokens) - 1, spec.fields.num_layers, 1)
        routes = np.tile(np.arange(spec.fields.moe_router_topk), shape)
    group = TrainGroup(
        prompt,
        [Episode.sampled(tokens, np.zeros(len(tokens), np.float32), False, routes)] * 2,
        [1.0, -1.0],
    )
    share = share_step([group] * spec.layout.dp, spec)[0]
    worker.train([replace(share, trained=[share.trained[0]] * microbatches)])


def count(spec: PolicySpec, folder: Path) -> tuple[dict[str, Events], list[str]]:
    """Count one decoding step's and one microbatch's events, and list the run's violations."""
    import torch  # noqa: F401 (its import installs the simulation)

    from tests.support.simulated_cuda import device, nccl

    nccl.mirror_peers()
    with device.recording() as events:
        worker = Worker(spec, RankInfo(0, folder / "store", threads=1))

        def of_one_more(run: Callable[[Worker, int], None], size: int) -> Events:
            """A run of `size` + 1 less one of `size`: what happens once a call cancels out."""
            totals = []
            for each in (
                size,
                size,
                size + 1,
            ):  # the first also fills caches, and makes the optimizer's state
                run(worker, each)
                totals.append({kind: events.pop(event, Counter()) for kind, event in KINDS.items()})
            return {kind: totals[2][kind] - totals[1][kind] for kind in KINDS}

        counts = {"decode": of_one_more(generate, 2)} if spec.algorithm.generates else {}
        counts["microbatch"] = of_one_more(train, 1)
        worker.save(folder / "rank_0.safetensors", with_optimizer=True)
        worker.close()
    return counts, sorted(events["violation"])


def _traffic(spec: PolicySpec, divisor: int, store: Path) -> Counter[str]:
    from tests.support.simulated_cuda import device

    tokens = microbatch_tokens(spec.settings) // divisor
    with device.recording() as events, closing(Worker(spec, RankInfo(0, store, 1))) as worker:
        totals = []
        for microbatches in (1, 1, 2):
            # A completion's last token is only a target, and takes no row.
            train(worker, microbatches, (tokens // 8, tokens * 7 // 16 + 1))
            totals.append(events.pop("bytes"))
    return totals[2] - totals[1]


def count_bytes(name: str, overrides: list[str], folder: Path) -> Counter[str]:
    """The bytes that each kernel moves for a full microbatch, except in products and attention.

    The true widths would not fit in memory. If the widths and the tokens are all divided by n, the
    bytes are a / n + b / n**2. So two such runs give a + b, the bytes at the true size.
    """
    by_16, by_8 = (
        _traffic(narrow_spec(name, overrides, n), n, folder / f"store-{n}") for n in (16, 8)
    )
    kernels = (each for each in by_8 if not PRODUCTS_AND_ATTENTION.search(each))
    return Counter({each: 120 * by_8[each] - 224 * by_16[each] for each in kernels})


def show(counts: dict[str, Events], violations: list[str]) -> None:
    for part, by_kind in counts.items():
        for kind, events in by_kind.items():
            print(f"{part}: {events.total():,} {kind}")
            for what, times in events.most_common(10):
                print(f"{times:10,}  {what}")
    print("\n".join(f"violation: {each}" for each in violations) or "No violation.")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--bytes", action="store_true", help="also count memory traffic")
    args = parser.parse_intermixed_args()
    if not simulated_cuda.is_active():
        os.execve(sys.executable, [sys.executable, *sys.argv], simulated_cuda.environment(gpus=1))
    try:
        spec = narrow_spec(args.recipe, args.overrides)
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    with tempfile.TemporaryDirectory() as folder:
        counts, violations = count(spec, Path(folder))
        if args.bytes:
            counts["microbatch"]["bytes"] = count_bytes(args.recipe, args.overrides, Path(folder))
    if args.json:
        totals = {
            part: {kind: each[kind].total() for kind in each} for part, each in counts.items()
        }
        print(json.dumps(totals | {"violations": violations}, indent=2))
    else:
        show(counts, violations)
    return 1 if violations else 0


if __name__ == "__main__":
    sys.exit(main())
