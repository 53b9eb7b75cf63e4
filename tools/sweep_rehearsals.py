"""Rehearse, with three seeds, every shipped recipe and every runnable MoE recipe in the folders.

python tools/sweep_rehearsals.py [FOLDER...]
"""

import sys
from collections.abc import Iterator
from pathlib import Path

from nemo_rl_moe.checks.check import check
from nemo_rl_moe.cluster.actors import open_cluster
from nemo_rl_moe.config.catalog import shipped_recipes
from nemo_rl_moe.config.loading import read_recipe
from nemo_rl_moe.metrics.terminal import terminal
from nemo_rl_moe.rehearse.run import Rehearsal
from nemo_rl_moe.rehearse.shrink import MOST_RANKS, covering_layouts
from nemo_rl_moe.spec.effective import CFG
from nemo_rl_moe.spec.plan import Plan

SEEDS = (42, 1, 7)


def runnable(folders: list[str]) -> Iterator[Plan]:
    yield from (Plan.of(read_recipe(name)) for name in shipped_recipes())
    for path in sorted(path for folder in folders for path in Path(folder).rglob("*.yaml")):
        overrides = ["policy.generation.backend=megatron"]
        # These name a converted copy, by a variable.
        if "deepseek-v3" in path.name or "dsv3" in path.name:
            overrides.append("policy.model_name=deepseek-ai/DeepSeek-V3")
        recipe = read_recipe(path, overrides)
        if (
            not recipe.statements.get(f"{CFG}.enabled")
            or not recipe.settings["policy"]["megatron_cfg"]["enabled"]
        ):
            continue
        plan = Plan.of(recipe)
        if (
            plan.source
            and plan.fields.num_moe_experts
            and not any(finding.blocks for finding in check(plan))
        ):
            yield plan


def main() -> None:
    plans, passed = list(runnable(sys.argv[1:])), 0
    with open_cluster(MOST_RANKS, "cpu") as cluster, terminal():
        for seed in SEEDS:
            for plan in plans:
                seeded = Plan.of(plan.recipe.with_overrides([f"grpo.seed={seed}"]))
                passed += Rehearsal(seeded, "cpu", cluster).run(
                    covering_layouts(seeded), verbose=False
                )
                sys.stdout.flush()
    total = len(plans) * len(SEEDS)
    print(f"{passed} of {total} rehearsals passed: {len(plans)} recipes x {len(SEEDS)} seeds.")
    sys.exit(passed < total)


if __name__ == "__main__":
    main()
