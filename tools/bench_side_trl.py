"""TRL's side of `bench_vs_trl.py`. Takes the folder that holds job.json."""

import json
import sys
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from bench_vs_trl import noise
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

LORA = LoraConfig(r=8, lora_alpha=32, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"])


class Clock(TrainerCallback):
    def __init__(self, model: Any) -> None:
        self.steps: list[dict[str, float]] = []
        self.decoding = False
        experts = [layer for layer in model.modules() if type(layer).__name__.endswith("Experts")]
        self.expert = sum(weight[0].nbytes for weight in experts[0].parameters())
        self.others = sum(
            w.nbytes for name, w in model.named_parameters() if ".experts." not in name
        )
        model.register_forward_pre_hook(self._before_pass, with_kwargs=True)
        model.register_forward_hook(self._after_pass)
        for layer in experts:
            layer.register_forward_pre_hook(self._count_experts)

    def _before_pass(self, _model: Any, _args: Any, inputs: dict[str, Any]) -> None:
        self.decoding = inputs["input_ids"].shape[1] == 1
        self.pass_started = time.perf_counter()

    def _count_experts(self, _layer: Any, inputs: Any) -> None:
        if self.decoding:
            self.steps[-1]["decode_bytes"] += self.expert * len(inputs[1].unique())

    def _after_pass(self, *_: Any) -> None:
        if self.decoding:
            self.steps[-1]["decode_seconds"] += time.perf_counter() - self.pass_started
            self.steps[-1]["decode_bytes"] += self.others
        self.decoding = False

    def time(self, trainer: Any, method: str, name: str) -> None:
        run = getattr(trainer, method)

        def timed(*arguments: Any) -> Any:
            started = time.perf_counter()
            result = run(*arguments)
            self.steps[-1][name] += time.perf_counter() - started
            return result

        setattr(trainer, method, timed)

    def reward(self, completion_ids: list[list[int]], **_: Any) -> list[float]:
        self.steps[-1]["completion_tokens"] += sum(map(len, completion_ids))
        return [noise() for _ in completion_ids]

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.steps.append(defaultdict(float))
        self.started = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        step = self.steps[-1]
        step["step_seconds"] = time.perf_counter() - self.started
        step["training_seconds"] = (
            step["step_seconds"] - step["generation_seconds"] - step["reward_seconds"]
        )


def load_model(job: dict[str, Any], experts: str) -> Any:
    return AutoModelForCausalLM.from_pretrained(
        job["model"],
        dtype=getattr(torch, job["trl_precision"]),
        attn_implementation="sdpa",
        experts_implementation=experts,
    )


def main(folder: Path) -> None:
    job = json.loads((folder / "job.json").read_text())
    model = load_model(job, job["trl_experts"])
    config = GRPOConfig(
        output_dir=str(folder / "trl"),
        use_cpu=True,
        bf16=False,  # no autocast: the weights have the precision
        gradient_checkpointing=False,
        beta=0.0,
        router_aux_loss_coef=0.0,
        disable_dropout=True,
        learning_rate=job["lr"],
        lr_scheduler_type="constant",
        optim="adamw_torch_fused",
        num_generations=job["generations"],
        max_completion_length=job["new_tokens"],
        per_device_train_batch_size=job["trl_microbatch"],
        gradient_accumulation_steps=job["prompts"] * job["generations"] // job["trl_microbatch"],
        max_steps=job["warm_up"] + job["steps"],
        shuffle_dataset=False,
        logging_strategy="no",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    clock = Clock(model)
    trainer = GRPOTrainer(
        model,
        clock.reward,
        config,
        Dataset.from_dict({"prompt": job["texts"]}),
        processing_class=AutoTokenizer.from_pretrained(job["model"], padding_side="left"),
        peft_config=LORA if job["lora"] else None,
        callbacks=[clock],
    )
    clock.time(trainer, "_generate", "generation_seconds")
    clock.time(trainer, "_calculate_rewards", "reward_seconds")
    trainer.train()
    (folder / "trl.json").write_text(json.dumps(clock.steps))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
