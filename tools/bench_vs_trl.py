"""Time whole GRPO steps here and in TRL, in turn.

Both use the same model, prompts, sampling, LoRA and cores, and each side runs in a process of its
own. Needs the [trl] extra; docs/performance.md has the method and the results.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import random
import statistics
import sys
import tempfile
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import psutil

TOOLS = Path(__file__).resolve().parent
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
ENVIRONMENT = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "WANDB_MODE": "disabled",
    "THP_MEM_ALLOC_ENABLE": "1",  # huge pages, which our workers ask for anyway
}


@dataclass(frozen=True)
class Workload:
    prompts: int
    generations: int
    new_tokens: int
    lr: float
    lora: bool
    warm_up: int  # steps that are not counted
    steps: int
    precision: str = "float32"
    trl_precision: str | None = None  # by default the same
    # TRL's settings. `bench_trl_settings.py` searches for those that are not stated.
    trl_experts: str | None = None
    trl_microbatch: int | None = None


WORKLOADS = {
    "short": Workload(2, 8, 8, 5e-5, True, 1, 4),
    "gsm8k": Workload(2, 8, 256, 5e-5, True, 0, 2),
    "tiny": Workload(16, 16, 3, 1e-3, False, 20, 200),
}


def noise(*_: Any) -> float:
    """The reward. It varies in every group, so that no backward pass can be skipped."""
    return random.random()


def gsm8k_rows(file: Path | None, count: int) -> list[dict[str, str]]:
    folder = os.environ.get("NEMO_RL_MOE_TEST_DATA") or TOOLS.parents[1] / "shared" / "data"
    default = Path(folder, "gsm8k", "train.jsonl")
    if file or default.is_file():
        lines = (file or default).read_text(encoding="utf-8").splitlines()
        return list(map(json.loads, lines[:count]))
    import datasets

    return list(datasets.load_dataset("openai/gsm8k", "main", split=f"train[:{count}]"))


def model_and_prompts(args: argparse.Namespace, count: int, folder: Path) -> tuple[Path, list[str]]:
    """The model's folder, and the prompts as whole texts, so that no side applies a template."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    from nemo_rl_moe.chat.tokenizer import digit_tokenizer
    from nemo_rl_moe.models.source import fetch_folder, find_model

    draw = random.Random(0).randrange
    if args.workload == "tiny":
        torch.manual_seed(0)
        config = AutoConfig.for_model(
            **find_model("random:qwen3_moe").config, eos_token_id=11, pad_token_id=11
        )
        AutoModelForCausalLM.from_config(config).save_pretrained(folder / "model")
        digit_tokenizer().save_pretrained(folder / "model")
        return folder / "model", [f"{draw(1000):03}=" for _ in range(count)]
    if args.workload == "short":
        questions = [f"What is {draw(10, 100)} + {draw(10, 100)}?" for _ in range(count)]
    else:
        questions = [row["question"] for row in gsm8k_rows(args.gsm8k, count)]
    model = fetch_folder(GRANITE, weights=True)
    tokenizer = AutoTokenizer.from_pretrained(model)
    chats = [[{"role": "user", "content": question}] for question in questions]
    return model, tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)


def read_bandwidth() -> float:
    """Bytes a second, summing 1 GiB on every core: the best of ten."""
    import torch

    values, times = torch.ones(1 << 28), []
    for _ in range(10):
        started = time.perf_counter()
        values.sum()
        times.append(time.perf_counter() - started)
    return values.nbytes / min(times)


def peak_memory_of(command: list[str], output: Path) -> int:
    """Run one side of a benchmark, and return its peak memory.

    That is the resident memory of all its processes together, which counts shared pages in each.
    """
    with output.open("w+") as log:
        process, peak = psutil.Popen(command, stdout=log, stderr=log), 0
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                for _ in range(10):  # finding them costs more than reading them
                    peak = max(peak, sum(each.memory_info().rss for each in family))
                    time.sleep(0.1)
        if process.returncode:
            log.seek(0)
            sys.exit(f"error: the {output.stem} side failed:\n{log.read()[-3000:]}")
    return peak


def run_side(side: str, folder: Path) -> tuple[list[dict[str, float]], int]:
    """Run one side, and return its steps and its peak memory."""
    command = [sys.executable, str(TOOLS / f"bench_side_{side}.py"), str(folder)]
    peak = peak_memory_of(command, folder / f"{side}.log")
    return json.loads((folder / f"{side}.json").read_text()), peak


def with_best_settings(load: Workload, job: dict[str, Any], folder: Path) -> Workload:
    """Fill in TRL's settings. The search has its own process, so its memory is not TRL's."""
    if load.trl_experts and load.trl_microbatch:
        return load
    (folder / "job.json").write_text(json.dumps(asdict(load) | job))
    log = folder / "search.log"
    peak_memory_of([sys.executable, str(TOOLS / "bench_trl_settings.py"), str(folder)], log)
    trials = [line for line in log.read_text().splitlines() if "a microbatch" in line]
    print("TRL's estimated step with each setting:", *trials, sep="\n  ", file=sys.stderr)
    experts, microbatch = json.loads((folder / "settings.json").read_text())
    return replace(load, trl_experts=experts, trl_microbatch=microbatch)


def summary(steps: list[dict[str, float]], peak: int, bandwidth: float) -> dict[str, float]:
    mean = {name: statistics.fmean(step[name] for step in steps) for name in steps[0]}
    return mean | {
        "tokens_per_second": mean["completion_tokens"] / mean["step_seconds"],
        "decode_share_of_bandwidth": mean["decode_bytes"] / mean["decode_seconds"] / bandwidth,
        "peak_bytes": peak,
    }


def show(result: dict[str, Any]) -> None:
    print(
        "{workload}: means of {steps} steps on {cores} cores, in {precision}. TRL runs in "
        "{trl_precision}, with {trl_experts} experts and {trl_microbatch} sequences a "
        "microbatch.".format_map(result | result["settings"])
    )
    print(f"{'':28}{'ours':>10}{'TRL':>10}")
    for name in result["ours"]:
        label, unit = (name.replace("bytes", "GB"), 1e9) if name.endswith("bytes") else (name, 1)
        print(
            f"{label.replace('_', ' '):28}"
            + "".join(f"{result[side][name] / unit:10.4g}" for side in ("ours", "trl"))
        )
    print(
        f"Memory reads at {result['bandwidth'] / 1e9:.1f} GB/s. "
        f"Tokens a second: {result['speed_up']:.2f}x TRL's."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, required=True)
    parser.add_argument("--precision", choices=["float32", "bfloat16"])
    parser.add_argument("--steps", type=int, help="that are counted")
    parser.add_argument("--prompts", type=int, help="a step")
    parser.add_argument(
        "--trl-precision",
        choices=["float32", "bfloat16"],
        help="for a CPU on which torch's bfloat16 is slower than its float32",
    )
    parser.add_argument("--trl-experts", choices=["auto", "eager", "grouped_mm", "batched_mm"])
    parser.add_argument(
        "--trl-microbatch", type=int, help="sequences in one of TRL's training passes"
    )
    parser.add_argument(
        "--gsm8k", type=Path, metavar="FILE", help="a local copy of its train.jsonl"
    )
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    os.environ.update(ENVIRONMENT)
    if importlib.util.find_spec("trl") is None:
        parser.error("TRL is missing. Install this package's [trl] extra.")
    stated = {
        name: value
        for name, value in vars(args).items()
        if name in vars(WORKLOADS["tiny"]) and value is not None
    }
    load = replace(WORKLOADS[args.workload], **stated)
    load = replace(load, trl_precision=load.trl_precision or load.precision)
    for name in ("steps", "prompts", "trl_microbatch"):
        if stated.get(name, 1) < 1:
            parser.error(f"--{name.replace('_', '-')} must be at least 1")
    if (sequences := load.prompts * load.generations) % stated.get("trl_microbatch", 1):
        parser.error(f"--trl-microbatch must divide a step's {sequences} sequences")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        model, prompts = model_and_prompts(args, load.prompts * (load.warm_up + load.steps), folder)
        job = {"model": str(model), "texts": prompts}
        load = with_best_settings(load, job, folder)
        (folder / "job.json").write_text(json.dumps(asdict(load) | job))
        bandwidth, runs = read_bandwidth(), {}
        for side in ("ours", "trl"):
            runs[side] = run_side(side, folder)
            bandwidth = max(bandwidth, read_bandwidth())
    result: dict[str, Any] = {
        side: summary(steps[load.warm_up :], peak, bandwidth)
        for side, (steps, peak) in runs.items()
    }
    result["speed_up"] = result["ours"]["tokens_per_second"] / result["trl"]["tokens_per_second"]
    result |= {"workload": args.workload, "settings": asdict(load), "bandwidth": bandwidth}
    result["cores"] = len(os.sched_getaffinity(0))
    if args.json:
        print(json.dumps(result, indent=2))
    else:
        show(result)


if __name__ == "__main__":
    main()
