"""Time DPO steps here and in TRL, in turn, with LoRA on Granite's attention.

Both use the same model, pairs, precision and cores, and each side runs in a process of its own.
A pair is a GSM8K question, its solution, and another question's solution. Needs the [trl] extra;
docs/performance.md has the method and the results.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from bench_vs_trl import ENVIRONMENT, GRANITE, gsm8k_rows, peak_memory_of

BETA, LR, LORA_RANK, LORA_ALPHA = 0.1, 5e-5, 8, 32
LONGEST = 1024  # tokens; no pair is dropped or cut


def write_pairs(args: argparse.Namespace, file: Path) -> None:
    def turn(role: str, text: str) -> list[dict[str, str]]:
        return [{"role": role, "content": text}]

    rows = gsm8k_rows(args.gsm8k, 2 * args.pairs * (args.warm_up + args.steps))
    pairs = [
        {
            "prompt": turn("user", row["question"]),
            "chosen": turn("assistant", row["answer"]),
            "rejected": turn("assistant", other["answer"]),
        }
        for row, other in zip(rows[::2], rows[1::2], strict=True)
    ]
    file.write_text(json.dumps(pairs))


def ours(args: argparse.Namespace, folder: Path) -> list[dict[str, float]]:
    """An ordinary run on one rank, through Ray."""
    from nemo_rl_moe import api

    lora = {"target_modules": ["linear_qkv", "linear_proj"], "dim": LORA_RANK, "alpha": LORA_ALPHA}
    recipe = {
        "dpo": {"reference_policy_kl_penalty": BETA, "val_period": 0, "val_at_start": False},
        "policy": {
            "model_name": args.model,
            "precision": args.precision,
            "max_total_sequence_length": LONGEST,
            "train_global_batch_size": args.pairs,
            "sequence_packing": {"train_mb_tokens": LONGEST},
            "logprob_chunk_size": None,
            "megatron_cfg": {
                "peft": {"enabled": True, **lora},
                "optimizer": {"lr": LR, "weight_decay": 0},
            },
        },
        "data": {"shuffle": False, "train": {"data_path": str(folder / "pairs.json")}},
        "logger": {"log_dir": str(folder / "logs")},
        "cluster": {"device": "cpu"},
    }
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    return [
        {"step_seconds": step["timing/train/total_step_time"], "tokens": step["train/tokens"]}
        for step in api.train(folder / "recipe.yaml")
    ]


def trl(args: argparse.Namespace, folder: Path) -> list[dict[str, float]]:
    """TRL's trainer, whose reference is the model with its adapter switched off, as ours is."""
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, TrainerCallback
    from trl import DPOConfig, DPOTrainer

    seconds: list[float] = []

    class Clock(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            seconds.append(time.perf_counter())

        def on_step_end(self, *_: Any, **__: Any) -> None:
            seconds[-1] = time.perf_counter() - seconds[-1]

    model = AutoModelForCausalLM.from_pretrained(
        args.model,
        dtype=getattr(torch, args.precision),
        attn_implementation="sdpa",
        experts_implementation=args.trl_experts,
    )
    config = DPOConfig(
        output_dir=str(folder / "trl"),
        use_cpu=True,
        bf16=False,  # no autocast: the weights have the precision
        activation_checkpointing=False,
        beta=BETA,
        router_aux_loss_coef=0.0,
        max_length=LONGEST,
        learning_rate=LR,
        lr_scheduler_type="constant",
        optim="adamw_torch_fused",
        per_device_train_batch_size=args.trl_microbatch,
        gradient_accumulation_steps=args.pairs // args.trl_microbatch,
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        logging_strategy="no",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    targets = ["q_proj", "k_proj", "v_proj", "o_proj"]
    trainer = DPOTrainer(
        model,
        args=config,
        train_dataset=Dataset.from_list(json.loads((folder / "pairs.json").read_text())),
        peft_config=LoraConfig(r=LORA_RANK, lora_alpha=LORA_ALPHA, target_modules=targets),
        callbacks=[Clock()],
    )
    trainer.train()
    lengths = [
        2 * len(row["prompt_ids"]) + len(row["chosen_ids"]) + len(row["rejected_ids"])
        for row in trainer.train_dataset
    ]
    return [
        {"step_seconds": each, "tokens": sum(lengths[step * args.pairs :][: args.pairs])}
        for step, each in enumerate(seconds)
    ]


SIDES = {"ours": ours, "trl": trl}


def measure(side: str, args: argparse.Namespace, folder: Path) -> dict[str, float]:
    """Run one side in a new process, and return its means over the steps that count."""
    command = [sys.executable, __file__, *sys.argv[1:], "--side", side, "--folder", str(folder)]
    peak = peak_memory_of(command, folder / f"{side}.log")
    steps = json.loads((folder / f"{side}.json").read_text())[args.warm_up :]
    means = {name: statistics.fmean(step[name] for step in steps) for name in steps[0]}
    return means | {"peak_gigabytes": peak / 1e9}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--precision", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--pairs", type=int, default=4, help="a step")
    parser.add_argument("--warm-up", type=int, default=1, help="steps that are not counted")
    parser.add_argument("--steps", type=int, default=2, help="that are counted")
    parser.add_argument(
        "--trl-experts", choices=["auto", "eager", "grouped_mm", "batched_mm"], default="auto"
    )
    parser.add_argument("--trl-microbatch", type=int, default=1, help="pairs in one of its passes")
    parser.add_argument("--gsm8k", type=Path, metavar="FILE", help="a copy of its train.jsonl")
    parser.add_argument("--only", choices=SIDES, help="time one side, as when tuning it")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--side", choices=SIDES, help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    counts = args.pairs, args.steps, args.trl_microbatch, args.warm_up + 1
    if min(counts) < 1 or args.pairs % args.trl_microbatch:
        parser.error("the counts must be positive, and --trl-microbatch must divide --pairs")
    return args


def main() -> None:
    args = parse_arguments()
    os.environ.update(ENVIRONMENT)
    if args.side:
        steps = SIDES[args.side](args, args.folder)
        (args.folder / f"{args.side}.json").write_text(json.dumps(steps))
        return
    with tempfile.TemporaryDirectory() as scratch:
        write_pairs(args, Path(scratch, "pairs.json"))
        result = {
            side: measure(side, args, Path(scratch)) for side in SIDES if args.only in (None, side)
        }
    if args.json:
        print(json.dumps(result, indent=2))
        return
    cores = len(os.sched_getaffinity(0))
    print(
        f"Means of {args.steps} steps of {args.pairs} pairs on {cores} cores, in {args.precision}"
    )
    for side, found in result.items():
        print(
            f"{side:5}",
            *(f"{name.replace('_', ' ')} {value:.4g}" for name, value in found.items()),
            sep="  ",
        )
    if not args.only:
        ratio = result["trl"]["step_seconds"] / result["ours"]["step_seconds"]
        print(f"A step is {ratio:.2f} times as fast as TRL's.")


if __name__ == "__main__":
    main()
