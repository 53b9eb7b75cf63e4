"""Rehearse every shipped recipe, and every recipe in the folders that passes `check`.

All run on one Ray. A rehearsal has two parts, the comparison of layouts and the engine's trial, and
recipes that shrink to the same part share it. NEMO_RL_MOE_VLLM_PYTHON is heeded as in `rehearse`.
"""

import argparse
import hashlib
import itertools
import json
import logging
import math
import re
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

from nemo_rl_moe.checks.check import check
from nemo_rl_moe.checks.explain import effective_values
from nemo_rl_moe.cluster.actors import open_cluster
from nemo_rl_moe.cluster.workers import Launcher
from nemo_rl_moe.config.catalog import shipped_recipes
from nemo_rl_moe.config.loading import LoadedRecipe, read_recipe
from nemo_rl_moe.errors import InputError, RunError
from nemo_rl_moe.metrics.terminal import terminal
from nemo_rl_moe.rehearse.engine import engine_trial
from nemo_rl_moe.rehearse.run import Rehearsal, low_precisions
from nemo_rl_moe.rehearse.shrink import MOST_RANKS, covering_layouts, tiny_recipe
from nemo_rl_moe.spec.resolved import MODEL_KEY, ResolvedConfig

logger = logging.getLogger("nemo_rl_moe.sweep")

PARTS = ("layouts", "engine")
_FOLDED = re.compile(r"\w+\.(dtensor_cfg|optimizer)\.")  # `megatron_cfg` has their values too


def runnable(path: Path, *overrides: str) -> ResolvedConfig | None:
    """The file's recipe, if it passes `check` and the shapes of its models are known."""
    if "deepseek-v3" in path.name or "dsv3" in path.name:  # these leave the name to the user
        overrides = (*overrides, f"{MODEL_KEY}=deepseek-ai/DeepSeek-V3")
    resolved = ResolvedConfig.of(read_recipe(path, overrides))
    is_known = all(model.source for model in (resolved, *resolved.roles.values()))
    return resolved if is_known and not any(each.blocks for each in check(resolved)) else None


def signature(recipes: Sequence[LoadedRecipe], *more: object) -> str:
    """Equal for runs that differ in no value that the trainer acts on."""
    tiny = [ResolvedConfig.of(recipe) for recipe in recipes]
    models = [model for each in tiny for model in (each, *each.roles.values())]
    values = [
        {key: value for key, value in effective_values(model).items() if not _FOLDED.match(key)}
        for model in models
    ]
    return hashlib.sha256(json.dumps([values, more], sort_keys=True).encode()).hexdigest()


@dataclass(frozen=True)
class Verdict:
    """The outcome of one part of a recipe's rehearsal, which is one line of the record."""

    recipe: str
    seed: int
    part: str
    signature: str  # empty where there is nothing to run
    passed: bool


class Sweep:
    """Rehearses on one cluster, and never repeats a part, also of the sweeps in its `record`."""

    def __init__(self, cluster: Launcher, record: Path | None = None) -> None:
        self.cluster, self.record = cluster, record
        lines = record.read_text().splitlines() if record and record.exists() else []
        self.verdicts = [Verdict(**json.loads(line)) for line in lines]

    def passes(self, resolved: ResolvedConfig, part: str) -> bool:
        name = Path(resolved.recipe.name).stem
        key, run = self._layouts(resolved) if part == "layouts" else self._engine(resolved)
        if same := next((each for each in self.verdicts if key and each.signature == key), None):
            passed = same.passed
            logger.info(f"{'ok' if passed else 'FAILED'}: the {part} of {name}, as {same.recipe}")
        else:
            try:
                passed = run()
            except (InputError, RunError) as error:
                logger.info(f"FAILED: the {part} of {name}: {error}")
                passed = False
        self.verdicts.append(verdict := Verdict(name, resolved.algorithm.seed, part, key, passed))
        if self.record:
            with self.record.open("a") as file:
                print(json.dumps(asdict(verdict)), file=file)
        return passed

    def verdict(self, path: Path, seed: int, part: str) -> bool | None:
        wanted = path.stem, seed, part
        found = (v.passed for v in self.verdicts if (v.recipe, v.seed, v.part) == wanted)
        return next(found, None)

    def _layouts(self, resolved: ResolvedConfig) -> tuple[str, Callable[[], bool]]:
        layouts = covering_layouts(resolved)
        # The tiny recipes are in float32, so they do not show which other precisions are tried.
        precisions = low_precisions(resolved, "cpu")
        key = signature([tiny_recipe(resolved, layout) for layout in layouts], precisions)
        return key, partial(Rehearsal(resolved, "cpu", self.cluster).run, layouts, verbose=False)

    def _engine(self, resolved: ResolvedConfig) -> tuple[str, Callable[[], bool]]:
        if (trial := engine_trial(resolved, "cpu")) is None:
            return "", lambda: True
        return signature([trial.recipe]), partial(trial.passes, self.cluster)


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="*", type=Path, metavar="FOLDER")
    parser.add_argument("--seeds", nargs="+", type=int, default=(42, 1, 7))
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--no-shipped", action="store_true", help="only the folders' recipes")
    parser.add_argument("--only", default="", metavar="REGEX", help="only these recipes, by name")
    parser.add_argument(
        "--record", type=Path, help="a file of verdicts, from which a sweep goes on"
    )
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no part after this")
    return parser.parse_args()


def main() -> None:
    options, started = _options(), time.monotonic()
    paths = [] if options.no_shipped else list(shipped_recipes().values())
    paths += sorted(path for folder in options.folders for path in folder.rglob("*.yaml"))
    paths = [path for path in paths if re.search(options.only, path.stem)]
    outcomes: dict[str, list[str]] = {"passed": [], "FAILED": [], "cannot run": [], "left": []}
    with open_cluster(MOST_RANKS, "cpu", engine_ranks=MOST_RANKS // 2) as cluster, terminal():
        sweep = Sweep(cluster, options.record)
        for seed, part, path in itertools.product(options.seeds, options.parts, paths):
            passed, otherwise = sweep.verdict(path, seed, part), "left"
            if passed is None and time.monotonic() - started < options.seconds:
                section, otherwise = read_recipe(path).algorithm.section, "cannot run"
                if resolved := runnable(path, f"{section}.seed={seed}"):
                    passed = sweep.passes(resolved, part)
                sys.stdout.flush()
            outcome = otherwise if passed is None else "passed" if passed else "FAILED"
            outcomes[outcome].append(f"the {part} of {path.stem} with seed {seed}")
    for outcome in ("cannot run", "FAILED"):
        for each in outcomes[outcome]:
            print(f"{outcome}: {each}")
    counts = ", ".join(f"{len(parts)} {outcome}" for outcome, parts in outcomes.items())
    distinct = len({verdict.signature for verdict in sweep.verdicts} - {""})
    print(f"Parts: {counts}. {distinct} distinct ones have run.")
    sys.exit(bool(outcomes["FAILED"] or outcomes["left"] or not outcomes["passed"]))


if __name__ == "__main__":
    main()
