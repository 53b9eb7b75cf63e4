"""Run `check` offline on a folder of NeMo RL's recipes, and print the tables of docs/nemo-rl.md."""

import argparse
import os
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from nemo_rl_moe.checks.check import check
from nemo_rl_moe.cli.check import with_chat_findings
from nemo_rl_moe.config.loading import read_recipe
from nemo_rl_moe.spec.resolved import MODEL_KEY, ResolvedConfig

KINDS = {
    "grpo": "GRPO and DAPO",
    "sft": "SFT",
    "dpo": "DPO",
    "ppo": "PPO",
    "distillation": "Distillation",
    "rm": "Reward model",
}
# A refused recipe counts under the first need that matches the key of one of its refusals.
NEEDS = {
    "FP8 training": r"fp8_cfg",
    "MXFP8 rollouts": r"is_mx",
    "NVFP4 quantisation": r"quant_cfg|real_quant",
    "A `train_mb_tokens` that holds the longest sequence": r"train_mb_tokens",
    "A draft model": r"draft|speculative_config",
    "An FP8 KV cache": r"kv_cache_dtype",
    "A model's name, as in NeMo RL: add `policy.model_name=deepseek-ai/DeepSeek-V3`": r"model_name",
}
UNBUILT_FAMILIES = r"gemma-3|[Mm]istral"


@dataclass(frozen=True)
class Verdict:
    """What `check` says of one recipe."""

    kind: str
    refused: list[str]  # the keys of its refusals
    unknown_models: list[str]  # whose shape is not built in

    @classmethod
    def of(cls, path: Path) -> "Verdict":
        resolved = ResolvedConfig.of(read_recipe(path))
        findings = with_chat_findings(resolved, check(resolved, loading_code=True))
        models = [resolved, *resolved.roles.values()]
        return cls(
            KINDS[resolved.algorithm.section],
            [finding.key for finding in findings if finding.blocks],
            [model.get(MODEL_KEY) for model in models if model.source is None],
        )

    @property
    def need(self) -> str | None:
        """What it lacks to run, or to be checked in full."""
        if re.search(UNBUILT_FAMILIES, " ".join(self.unknown_models)):
            return "A family that is not built: Gemma 3 or Mistral"
        if self.refused:
            keys = " ".join(self.refused)
            return next((need for need in NEEDS if re.search(NEEDS[need], keys)), keys)
        return "The Hub, for a model's shape" if self.unknown_models else None


def tables(verdicts: list[Verdict]) -> str:
    lines = ["| Kind | Recipes | Pass `check` offline | With every rule run |", "|---|---|---|---|"]
    for kind in (*KINDS.values(), "All"):
        own = [each for each in verdicts if kind in (each.kind, "All")]
        passed = [each for each in own if not each.refused]
        in_full = sum(each.need is None for each in own)
        lines.append(f"| {kind} | {len(own)} | {len(passed)} | {in_full} |")
    lines += ["", "| The rest need | Recipes | Refused offline |", "|---|---|---|"]
    for need, count in Counter(each.need for each in verdicts if each.need).most_common():
        refused = sum(each.need == need and bool(each.refused) for each in verdicts)
        lines.append(f"| {need} | {count} | {refused} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="NeMo RL's examples/configs")
    parser.add_argument("--names", action="store_true", help="also name each recipe with a need")
    options = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"  # read when the hub's library is first imported
    verdicts = {path.stem: Verdict.of(path) for path in sorted(options.folder.rglob("*.yaml"))}
    print(tables(list(verdicts.values())))
    for name, verdict in verdicts.items() if options.names else ():
        if verdict.need:
            print(f"{name}: {verdict.need}")


if __name__ == "__main__":
    main()
