"""The parts of `gpu_report.py`.

Each yields lines of Markdown as it goes, and raises where it finds a fault. Each does its own
imports, so that a missing package fails only the parts that need it.
"""

import argparse
import functools
import gc
import json
import math
import platform
import shutil
import signal
import statistics
import subprocess
import sys
import textwrap
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

from gpu_report import NO_GPU, ROOT

from tests.support import simulated_cuda

IN_PROCESS = ["cluster.in_process=true", "cluster.device=cuda", "cluster.gpus_per_node=1"]
IN_PROCESS += ["policy.megatron_cfg.expert_model_parallel_size=1"]
# Experts, top-k, an expert's width, and the share of tokens that choose one expert.
LAYER_SHAPES = ((8, 2, 2048, 0.0), (8, 2, 2048, 0.6), (64, 8, 256, 0.0), (64, 8, 256, 0.6))
LAYER_TARGET = 1.9
PLAN_TOLERANCE = 0.15
WIDE_BYTES = 75 * 2**30  # of a GPU that holds the wide model with every weight's optimizer state
# Of a training step: its speed as a multiple of Transformers', and its share of the GPU's peak.
STEP_TARGET, PEAK_TARGET = 1.5, 0.4
TIMING = "timing/train/"
Lines = Iterator[str]
Metrics = dict[str, Any]


def row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def header(*titles: str) -> str:
    return f"{row(*titles)}\n{'|---' * len(titles)}|"


def require(holds: bool, otherwise: str) -> None:
    if not holds:
        sys.exit(otherwise)


def output_of(*command: str) -> str:
    if not shutil.which(command[0]):
        return "unknown"
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    return " ".join(done.stdout.split()) if done.returncode == 0 else "unknown"


def machine(_folder: Path, _shrunk: bool) -> Lines:
    import torch

    from nemo_rl_moe.cluster.gpus import why_no_cuda

    yield header("What", "Version")
    yield row("Checkout", output_of("git", "describe", "--always", "--dirty"))
    yield row("Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    for name in ("torch", "megatron-core", "transformers", "torchao"):
        yield row(
            name, next((each.version for each in metadata.distributions(name=name)), "missing")
        )
    if reason := why_no_cuda():
        print(f"The report needs a GPU, and {reason}.")
        sys.exit(NO_GPU)
    gpu = torch.cuda.get_device_properties(0)
    size = f"SM{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.1f} GiB"
    yield row("GPUs", f"{torch.cuda.device_count()} x {gpu.name}, {size}")
    if simulated_cuda.is_active():
        yield "\n**The device is simulated: it is not a GPU, and its times mean nothing.**"
        return
    yield row(
        "Driver",
        output_of("nvidia-smi", "--id=0", "--query-gpu=driver_version", "--format=csv,noheader"),
    )
    yield row("CUDA and NCCL", f"{torch.version.cuda} and {torch.cuda.nccl.version()}")


def train(overrides: list[str]) -> tuple[Any, list[Metrics]]:
    from nemo_rl_moe.config.loading import read_recipe
    from nemo_rl_moe.trainer.launch import launch

    recipe = read_recipe("quickstart", [*overrides, *IN_PROCESS])
    return recipe, launch(recipe)


def speed(steps: list[Metrics]) -> Lines:
    yield header("Median after the first step", "Value")
    timings = [name for name in steps[-1] if name.startswith(TIMING) and "peak_memory" not in name]
    for name in timings:
        yield row(f"`{name}`", f"{statistics.median(each[name] for each in steps[1:]):,.4g}")
    error = statistics.median(each["train/token_mult_prob_error"] for each in steps)
    yield row("`train/token_mult_prob_error`", f"{error:.4f}")
    require(
        all(math.isfinite(each["train/grad_norm"]) for each in steps), "A gradient was not finite."
    )
    require(error < 1.05, "Generation and training disagree by more than bfloat16's rounding.")


def quickstart(folder: Path, shrunk: bool) -> Lines:
    overrides = ["policy.precision=bfloat16", f"logger.log_dir={folder}"]
    if shrunk:
        overrides.append("grpo.max_num_steps=3")
    _, steps = train(overrides)
    first = steps[0]["train/reward"]
    last = statistics.mean(each["train/reward"] for each in steps[-10:])
    yield f"In {len(steps)} steps the reward went from {first:.2f} to {last:.2f}.\n"
    yield from speed(steps)
    require(shrunk or last > 0.8, "It did not learn: the reward should end above 0.8.")


def memory_rows(title: str, recipe: Any, metrics: Metrics, runtime: int) -> tuple[list[str], float]:
    """The table's rows of planned and measured memory, and the largest relative error."""
    from tests.support.shapes import planned_and_measured

    rows, errors = [], []
    for phase, (planned, measured) in planned_and_measured(recipe, metrics).items():
        errors.append(planned / (measured - runtime) - 1)
        sizes = (f"{size / 2**20:,.0f}" for size in (planned, measured - runtime))
        rows.append(row(title, phase, *sizes, f"{errors[-1]:+.1%}"))
    return rows, max(map(abs, errors))


MEMORY_HEADER = header("Run", "Phase", "Planned, MiB of tensors", "Measured", "Error")


def wide_sizes(shrunk: bool) -> dict[str, Any]:
    from nemo_rl_moe.models.source import find_model

    sizes = {**find_model("Qwen/Qwen3-30B-A3B").config, "num_hidden_layers": 4}
    if shrunk:
        sizes |= {"hidden_size": 32, "moe_intermediate_size": 16, "head_dim": 8, "vocab_size": 512}
    return sizes


def wide(folder: Path, shrunk: bool) -> Lines:
    import torch

    from tests.support.shapes import workload

    sizes = wide_sizes(shrunk)
    prompts, prompt_tokens, new_tokens = (2, 16, 4) if shrunk else (8, 256, 96)
    overrides = workload(
        folder, "qwen3_moe", sizes, prompts, 8, prompt_tokens, new_tokens, microbatch=4096
    )
    lora = torch.cuda.get_device_properties(0).total_memory < WIDE_BYTES
    overrides += [
        "policy.precision=bfloat16",
        "grpo.max_num_steps=3",
        f"policy.megatron_cfg.peft.enabled={lora}",
    ]
    yield (
        f"{prompts} prompts of {prompt_tokens} tokens, 8 completions of {new_tokens}, "
        "bfloat16, a KL term.\n"
    )
    recipe, steps = train(overrides)
    yield MEMORY_HEADER
    yield from memory_rows("LoRA" if lora else "Whole", recipe, steps[-1], runtime=0)[0]
    yield ""
    yield from speed(steps)


def milliseconds(run: Callable[[], object], shrunk: bool) -> float:
    """The median time of a call on the GPU, with a cold cache."""
    if shrunk:
        run()
        return math.nan
    from triton.testing import do_bench

    return do_bench(run, warmup=5, rep=30, return_mode="median")


def kernels(_folder: Path, shrunk: bool) -> Lines:
    import torch

    from nemo_rl_moe.gpu import fused
    from tests.support import gpu_kernels

    tokens, sizes = (16, gpu_kernels.ODD) if shrunk else (4096, gpu_kernels.QWEN3)
    draw = fused.Draw(torch.device("cuda", 0))
    if not shrunk:  # the host would take a minute to draw so many values
        draw.normal = lambda shape, dtype: torch.randn(shape, dtype=dtype, device=draw.device)
    yield f"{tokens:,} tokens at Qwen3-30B-A3B's widths, in bfloat16.\n"
    yield header("Operation", "Case", "Fused, ms", "Plain, ms", "Plain / fused")

    def timed(name: str, title: str, *runs: Callable[[], object]) -> str:
        ours, plain = (milliseconds(run, shrunk) for run in runs)
        return row(f"`{name}`", title, f"{ours:.3f}", f"{plain:.3f}", f"{plain / ours:.1f}x")

    for name, title, arguments in gpu_kernels.cases(draw, tokens, torch.bfloat16, **sizes):
        operation = gpu_kernels.operations()[name]
        runs = (functools.partial(run, *arguments) for run in (operation, operation.plain))
        yield timed(name, title, *runs)
    for title, *runs in gpu_kernels.attention_cases(draw, tokens):
        yield timed("attention", title, *runs)
    require(all(fused.verdicts.values()), "A kernel failed its check, and the plain code ran.")


def step(folder: Path, shrunk: bool) -> Lines:
    import torch
    from bench_gpu_step import Shape, measure

    if not shrunk and torch.cuda.get_device_properties(0).total_memory < WIDE_BYTES:
        yield "Skipped, as this GPU cannot hold the optimizer's state."
        return
    shapes = {Shape(8, 8, 256, 96): (4096, 8192, 12288), Shape(2, 16, 256, 3840): (8192, 16384)}
    shapes = {Shape(2, 2, 16, 4): (64,)} if shrunk else shapes
    yield header("Side", "Prompts x completions", "Seconds", "Microbatch", "Peak GiB", "Of peak")
    found = {}
    with simulated_cuda.allowing_atomic_sums():
        for side, shape, timing in measure(wide_sizes(shrunk), shapes, folder, repeats=2):
            found[side, shape] = timing
            title = "{} x {}, of {} + {:,} tokens".format(*shape)
            memory, share = timing.peak_bytes / 2**30, timing.peak_share
            cells = f"{timing.seconds:.3f}", timing.microbatch, f"{memory:.1f}"
            yield row(side, title, *cells, f"{share:.0%}" if share else "")
    for shape in shapes:
        ours, theirs = found["Ours", shape], found["Transformers", shape]
        ratio, share = theirs.seconds / ours.seconds, ours.peak_share or math.nan
        yield (
            f"\nWith completions of {shape.new_tokens:,} tokens, ours is {ratio:.2f}x Transformers "
            f"(the target is {STEP_TARGET}x) at {share:.0%} of the peak ({PEAK_TARGET:.0%}). "
            f"The gradients' norms are {ours.grad_norm:.4g} and {theirs.grad_norm:.4g}."
        )
        require(
            math.isclose(ours.grad_norm, theirs.grad_norm, rel_tol=0.03),
            "Our gradient's norm differs from Transformers' by more than 3%.",
        )


def layer(_folder: Path, shrunk: bool) -> Lines:
    import bench_moe_layer

    tokens, dim, narrowing, repeats = (256, 32, 16, 1) if shrunk else (8192, 768, 1, 15)
    yield f"{tokens:,} tokens, dim {dim}, bfloat16, with the router; ms, and peak MiB.\n"
    yield header("Experts, top-k, hidden", "On one expert", *bench_moe_layer.NAMES, "Padded / ours")
    results, uneven = [], []
    for experts, top_k, hidden, skew in LAYER_SHAPES:
        shape = {
            "local_num_experts": experts,
            "top_k": top_k,
            "hidden_dim": hidden // narrowing,
            "dim": dim,
        }
        shape |= {"seq_len": tokens, "skew": skew, "repeats": repeats, "recipe": "bf16"}
        shape |= {"dense-side": 256}  # the report does not show the limit
        with simulated_cuda.allowing_atomic_sums():
            found = bench_moe_layer.measure(
                bench_moe_layer.arguments([f"--{k}={v}" for k, v in shape.items()])
            )
        ms, peaks = found["ms"], found["peak_bytes"]
        cells = [
            ms[name] and f"{ms[name]:.2f}, {peaks[name] / 2**20:,.0f}"
            for name in bench_moe_layer.NAMES
        ]
        ratio = (ms["padded"] or math.nan) / ms["ours"]
        title, share = f"{experts}, {top_k}, {shape['hidden_dim']}", found["busiest_expert_share"]
        yield row(title, f"{share:.0%}", *cells, f"{ratio:.2f}x")
        results.append(found)
        if skew:
            uneven.append(ratio)
    if not (shrunk or simulated_cuda.is_active()):
        verdict = "met" if all(ratio >= LAYER_TARGET for ratio in uneven) else "MISSED"
        yield f"\nThe target of {LAYER_TARGET}x under uneven routing is {verdict}."
    differences = json.dumps([each["differences"] for each in results])
    require(
        all(each["agree"] for each in results), f"The forms give different results: {differences}"
    )


def memory(folder: Path, shrunk: bool) -> Lines:
    import torch

    from tests.support.shapes import MID_SIZED

    yield MEMORY_HEADER
    errors = []
    for title, overrides_of in MID_SIZED.items():
        recipe, steps = train(overrides_of(folder, shrink=32 if shrunk else 1))
        gc.collect()
        # What outlasts a run is cuBLAS's workspace, which `plan` counts under the runtime.
        rows, error = memory_rows(title, recipe, steps[-1], torch.cuda.memory_allocated())
        yield from rows
        errors.append(error)
    require(
        shrunk or max(errors) < PLAN_TOLERANCE,
        f"An estimate is off by more than {PLAN_TOLERANCE:.0%}.",
    )


def tests(folder: Path, shrunk: bool) -> Lines:
    command = [sys.executable, "-m", "pytest", "tests/gpu", "-q", "-rfE", "--tb=short"]
    command += ["--disable-warnings", "-p", "no:cacheprovider", f"--basetemp={folder}/tmp"]
    if shrunk:
        few = (
            "test_kernels or test_nothing_of_the_cpus_path "
            "or (three_steps_in_float32 and qwen3_moe)"
        )
        command += ["-k", few]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
    ) as pytest:
        signal.signal(signal.SIGINT, lambda *_: pytest.send_signal(signal.SIGINT))
        output = pytest.communicate()[0]
    yield textwrap.indent(output, "    ")
    require(pytest.returncode == 0, "Not every test passed.")


if __name__ == "__main__":
    every = machine, quickstart, wide, kernels, step, layer, memory, tests
    parts = {part.__name__: part for part in every}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("markdown", type=Path)
    parser.add_argument("--shrunk", action="store_true")
    args = parser.parse_args()
    with args.markdown.open("w", encoding="utf-8") as file:
        for line in parts[args.part](args.markdown.parent, args.shrunk):
            print(line, file=file, flush=True)
