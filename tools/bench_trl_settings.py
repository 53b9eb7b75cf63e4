"""Search for TRL's fastest expert implementation and microbatch size, for `bench_vs_trl.py`.

Takes the folder that holds job.json. A whole step with every setting would take hours, so a trial
times one decoding pass and one training microbatch of the job's model, and scales them to a step.
"""

import functools
import json
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch
from bench_side_trl import LORA, load_model
from peft import get_peft_model
from transformers import AutoTokenizer

FIRST_MICROBATCH_TOKENS = 700
LEAST_SECONDS = 0.5  # for which a quick pass is repeated


def best_seconds(run: Callable[[], object]) -> float:
    times: list[float] = []
    while sum(times) < LEAST_SECONDS:
        started = time.perf_counter()
        run()
        times.append(time.perf_counter() - started)
    return min(times)


class Trials:
    def __init__(self, job: dict[str, Any]) -> None:
        self.new_tokens, self.base = job["new_tokens"], load_model(job, "auto")
        self.model = get_peft_model(self.base, LORA) if job["lora"] else self.base
        prompts = AutoTokenizer.from_pretrained(job["model"])(job["texts"][: job["prompts"]])
        length = max(map(len, prompts.input_ids)) + self.new_tokens  # as TRL pads to the longest
        # The prompts' own text stands in for the completions, from another place in each row.
        text = torch.tensor([token for prompt in prompts.input_ids for token in prompt])
        starts = 7 * torch.arange(job["prompts"] * job["generations"])
        self.rows = text[(starts[:, None] + torch.arange(length)) % len(text)]
        self.resident = psutil.Process().memory_info().rss

    def implementations(self) -> list[str]:
        """`batched_mm` copies an expert for each token that chose it, which few models can hold."""
        stacked = (each for name, each in self.base.named_parameters() if ".experts." in name)
        copies = sum(each[0].nbytes for each in stacked) * self.base.config.num_experts_per_tok
        fits = 4 * copies * self.rows.numel() < psutil.virtual_memory().available
        return ["auto", "grouped_mm", "eager"] + ["batched_mm"] * fits

    def has_room_to_double(self) -> bool:
        peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        held = psutil.Process().memory_info().rss
        return (
            self.resident + 2.2 * (peak - self.resident) < held + psutil.virtual_memory().available
        )

    def step_seconds(self, experts: str, microbatch: int) -> float:
        self.base.set_experts_implementation(experts)

        @torch.no_grad()
        def decode() -> None:
            self.model(self.rows[:, -1:], use_cache=False)

        def train() -> None:
            rows = self.rows[:microbatch]
            logits = self.model(rows, logits_to_keep=self.new_tokens, use_cache=False).logits
            logits.logsumexp(dim=2).sum().backward()

        decode()  # the first pass reads the weights from disk
        passes = len(self.rows) // microbatch
        seconds = self.new_tokens * best_seconds(decode) + passes * best_seconds(train)
        print(f"{experts}, {microbatch} a microbatch: {seconds:.3g} s", flush=True)
        return seconds


def search(job: dict[str, Any]) -> tuple[str, int]:
    """Compare the implementations at one size, and then change the size while that helps."""
    trials = Trials(job)
    seconds, (count, length) = functools.cache(trials.step_seconds), trials.rows.shape
    sizes = [size for size in range(1, count + 1) if count % size == 0]
    if job["trl_microbatch"]:
        sizes = [job["trl_microbatch"]]
    at = max(sum(size * length <= FIRST_MICROBATCH_TOKENS for size in sizes) - 1, 0)
    kinds = [job["trl_experts"]] if job["trl_experts"] else trials.implementations()
    experts, first = min(kinds, key=lambda kind: seconds(kind, sizes[at])), at

    def is_faster(other: int) -> bool:
        return seconds(experts, sizes[other]) < seconds(experts, sizes[at])

    while at + 1 < len(sizes) and trials.has_room_to_double() and is_faster(at + 1):
        at += 1
    while 0 < at <= first and is_faster(at - 1):
        at -= 1
    return experts, sizes[at]


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    found = search(json.loads((folder / "job.json").read_text()))
    (folder / "settings.json").write_text(json.dumps(found))
