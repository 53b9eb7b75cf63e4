"""Time one MoE layer, forward and backward, on one device and without communication."""

import argparse
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from nemo_rl_moe.checks.check import require_runnable
from nemo_rl_moe.config.loading import read_recipe
from nemo_rl_moe.errors import InputError
from nemo_rl_moe.policy.process import prepare_process
from nemo_rl_moe.spec.policy_spec import PolicySpec, Schedule
from nemo_rl_moe.spec.resolved import ResolvedConfig
from nemo_rl_moe.types import RankInfo

SHAPE = ("local_num_experts", "top_k", "dim", "hidden_dim", "seq_len", "local_batch_size")
PRESETS = {
    "granite": (32, 8, 1024, 512, 1024, 1),
    "fine": (128, 8, 512, 192, 2048, 1),
    "tiny": (64, 8, 128, 64, 1024, 1),
    "llama4": (8, 1, 5120, 8192, 8192, 16),
    "deepseek-v3": (8, 1, 7168, 2048, 8192, 16),
    "qwen3-30b": (128, 8, 2048, 768, 4096, 4),
}
STRESSES = {"60% on one expert": (1, 0.6), "ten times the tokens": (10, 0.0)}
NAMES = ("ours", "megatron", "transformers", "padded")
# The largest relative difference from ours. For MXFP8 it is the noise of three quantised products
# in a row.
TOLERANCES = {"fp32": 1e-5, "bf16": 3e-2, "mxfp8": 0.15}


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def arguments(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--preset", choices=PRESETS, default="granite", help="the last three are for GPUs"
    )
    for name in SHAPE:
        parser.add_argument(*{f"--{name}", f"--{name.replace('_', '-')}"}, type=positive, dest=name)
    parser.add_argument("--recipe", choices=TOLERANCES, default="fp32")
    parser.add_argument(
        "--skew", type=float, default=0.0, help="the share of tokens that choose one expert"
    )
    parser.add_argument(
        "--stress",
        action="store_true",
        help="also time ours at 60%% skew, and on ten times the tokens",
    )
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES, help="ours always runs")
    parser.add_argument("--repeats", type=positive, default=9)
    parser.add_argument(
        "--dense-side", type=positive, help="of the square product that gives the limit"
    )
    parser.add_argument(
        "--profile", nargs="?", const="moe_layer_trace.json", metavar="TRACE", type=Path
    )
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args(argv)
    if not 0 <= args.skew <= 1:
        parser.error("--skew must lie between 0 and 1")
    for name, value in zip(SHAPE, PRESETS[args.preset], strict=True):
        setattr(args, name, getattr(args, name) or value)
    args.tokens = args.seq_len * args.local_batch_size
    return args


def spec_of(args: argparse.Namespace, device: str) -> PolicySpec:
    """A one-layer policy, so that the trainer's own code builds the layer."""
    config = {
        "num_hidden_layers": 1,
        "hidden_size": args.dim,
        "moe_intermediate_size": args.hidden_dim,
        "num_experts": args.local_num_experts,
        "num_experts_per_tok": args.top_k,
        "norm_topk_prob": args.top_k > 1,
    }
    backend = {
        "expert_model_parallel_size": 1,
        "freeze_moe_router": False,
        "moe_router_dtype": "fp32",
        "moe_expert_precision": "mxfp8" if args.recipe == "mxfp8" else None,
    }
    overrides = [
        f"policy.hf_config_overrides={json.dumps(config)}",
        f"policy.megatron_cfg={json.dumps(backend)}",
    ]
    overrides += [f"policy.precision={'float32' if args.recipe == 'fp32' else 'bfloat16'}"]
    resolved = ResolvedConfig.of(
        read_recipe(
            "quickstart", [*overrides, f"cluster.device={device}", "cluster.gpus_per_node=1"]
        )
    )
    require_runnable(resolved)
    return PolicySpec.of(resolved, None, Schedule("rollout", 1), frozenset())


def bytes_needed(args: argparse.Namespace, rows: int) -> int:
    """Two copies of the weights, their gradients, and the hungriest form's activations."""
    weights = 3 * args.local_num_experts * args.dim * args.hidden_dim
    activations = rows * (4 * args.dim + 7 * args.hidden_dim) + args.tokens * (
        8 * args.dim + 6 * args.local_num_experts
    )
    return (6 * weights + activations) * (4 if args.recipe == "fp32" else 2)


def seconds(run: Callable[[], object], wait: Callable[[], None]) -> float:
    wait()
    started = time.perf_counter()
    run()
    wait()
    return time.perf_counter() - started


def peak_bytes(run: Callable[[], object], on_gpu: bool) -> int:
    """The most that one pass has allocated at once, beyond what was there before."""
    import torch

    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


def profile_ours(run: Callable[[], object], trace: Path, on_gpu: bool) -> None:
    import torch

    with torch.profiler.profile() as profile:
        run()
    profile.export_chrome_trace(str(trace))
    table = profile.key_averages().table(
        sort_by=f"self_{'device' if on_gpu else 'cpu'}_time_total", row_limit=15
    )
    print(f"{table}\nThe trace is in {trace}.", file=sys.stderr)


def enter(args: argparse.Namespace) -> tuple[Any, dict[str, Any]]:
    """The field, and its contenders. Transformers enters with both of its implementations."""
    import torch

    spec = spec_of(args, "cuda" if torch.cuda.is_available() else "cpu")
    device = prepare_process(spec, RankInfo(0, Path(), len(os.sched_getaffinity(0))))
    is_emulated = device.type == "cpu" and not torch.cpu._is_avx512_bf16_supported()
    if is_emulated and args.recipe != "fp32" and {"transformers", "padded"} & set(args.only):
        print(
            "note: torch's bfloat16 is so slow on this CPU that Transformers' and the padded "
            "experts may take an hour. `--only megatron` leaves them out.",
            file=sys.stderr,
        )
    free = (
        torch.cuda.mem_get_info()[0] if device.type == "cuda" else psutil.virtual_memory().available
    )
    rows = args.tokens * args.top_k * (10 if args.stress else 1)
    needed = bytes_needed(args, rows)
    if needed > free:
        raise InputError(
            f"this shape needs about {needed / 2**30:.1f} GiB, "
            f"and the {device.type} has {free / 2**30:.1f} GiB free. "
            "Lower --seq_len, --local_batch_size or --local_num_experts."
        )
    from moe_layer_contenders import Field

    from nemo_rl_moe.mcore import groups

    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    groups.leave()  # of an earlier shape
    groups.join(spec.layout, 0, torch.distributed.HashStore(), device, seed=0)
    field = Field(spec, device, args.tokens, args.skew)
    contenders = {"ours": field.ours()}
    if "megatron" in args.only:
        contenders["megatron"] = field.megatron()
    if "transformers" in args.only:
        contenders["transformers eager"] = field.transformers("eager")
        if args.dim % 8 == args.hidden_dim % 8 == 0:  # the grouped kernel's alignment
            contenders["transformers grouped_mm"] = field.transformers("grouped_mm")
    if (
        "padded" in args.only
        and bytes_needed(args, int(field.counts.max()) * args.local_num_experts) <= free
    ):
        contenders["padded"] = field.padded()
    return field, contenders


def measure(args: argparse.Namespace) -> dict[str, Any]:
    field, contenders = enter(args)
    import torch

    from nemo_rl_moe.moe.experts import name_of_products

    on_gpu = field.device.type == "cuda"
    dense, dense_share = field.dense(args.dense_side)
    runs = {
        name: partial(each.run, field.tokens, field.gradient) for name, each in contenders.items()
    }
    for name, (times, skew) in STRESSES.items() if args.stress else ():
        runs[name] = partial(contenders["ours"].run, *field.inputs(times * args.tokens, skew))
    differences, expected = {}, None
    for name, contender in contenders.items():
        found = contender.run(field.tokens, field.gradient, check=True)
        expected = expected or found
        differences[name] = max(
            float((a - b).norm() / b.norm()) for a, b in zip(found, expected, strict=True)
        )
    # In turn, so that whatever else slows the machine slows every form alike.
    wait = torch.cuda.synchronize if on_gpu else lambda: None
    rounds = [
        {name: seconds(run, wait) for name, run in (runs | {"limit": dense}).items()}
        for _ in range(args.repeats)
    ]
    ms = {name: 1000 * statistics.median(each[name] for each in rounds) for name in rounds[0]}
    fastest = {
        kind: min((n for n in runs if n.startswith(kind)), key=ms.__getitem__, default=None)
        for kind in NAMES
    }
    if args.profile:
        profile_ours(runs["ours"], args.profile, on_gpu)
    return {
        "ms": {kind: name and ms[name] for kind, name in fastest.items()}
        | {"limit": ms["limit"] * dense_share},
        "peak_bytes": {
            kind: name and peak_bytes(runs[name], on_gpu) for kind, name in fastest.items()
        },
        "forms": fastest,
        "stress": {
            name: {"ms": ms[name], "peak_bytes": peak_bytes(runs[name], on_gpu)}
            for name in STRESSES
            if args.stress
        },
        "differences": differences,
        "agree": all(value <= TOLERANCES[args.recipe] for value in differences.values()),
        "shape": {name: getattr(args, name) for name in (*SHAPE, "recipe", "skew")},
        "busiest_expert_share": float(field.counts.max() / args.tokens),
        "device": torch.cuda.get_device_name()
        if on_gpu
        else f"cpu, {torch.get_num_threads()} threads",
        "products": name_of_products(field.layer.config, field.device),
    }


def show(result: dict[str, Any]) -> None:
    ms = result["ms"]
    shape = ", ".join(f"{name} {value}" for name, value in result["shape"].items())
    print(f"{shape}\n{result['device']}; {result['products']}")
    print(f"The busiest expert gets {result['busiest_expert_share']:.0%} of the tokens.\n")
    print(
        f"{'':24}{'ms':>10}{'peak MiB':>10}{'our speed-up':>14}"
        f"{'of the limit':>14}{'difference':>12}"
    )
    for kind, name in result["forms"].items():
        if name is None:
            print(f"{kind:24}  not run: left out, or too large for the memory")
            continue
        print(
            f"{name:24}{ms[kind]:10.1f}{result['peak_bytes'][kind] / 2**20:10.0f}"
            f"{ms[kind] / ms['ours']:13.2f}x"
            f"{ms['limit'] / ms[kind]:14.0%}{result['differences'][name]:12.0e}"
        )
    print(f"{'limit (dense GEMM)':24}{ms['limit']:10.1f}")
    for name, each in result["stress"].items():
        times, memory = each["ms"] / ms["ours"], each["peak_bytes"] / result["peak_bytes"]["ours"]
        print(f"Ours with {name}: {times:.2f}x the time and {memory:.2f}x the memory.")


def main() -> int:
    args = arguments()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler announces every start and stop
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # and each block older than its start
    # As in a worker, and for every form. torch reads it on import.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    try:
        result = measure(args)
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    if args.json:
        print(json.dumps(result, indent=2))
    else:
        show(result)
    if not result["agree"]:
        print(
            f"error: the forms disagree by more than {TOLERANCES[args.recipe]:g}.", file=sys.stderr
        )
    return 0 if result["agree"] else 1


if __name__ == "__main__":
    sys.exit(main())
