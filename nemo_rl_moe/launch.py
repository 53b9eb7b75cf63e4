"""Put a run together from a recipe, and run it."""

import contextlib
import os
from pathlib import Path

from nemo_rl_moe.batch import Ranks
from nemo_rl_moe.cluster.actors import Cluster, WorkerError, open_cluster
from nemo_rl_moe.config.datasets import sources
from nemo_rl_moe.config.loading import LoadedRecipe
from nemo_rl_moe.config.validation import show
from nemo_rl_moe.envs.scoring import Scorer
from nemo_rl_moe.errors import RunError
from nemo_rl_moe.loop import Loop, Metrics, Observer
from nemo_rl_moe.metrics.log import FAILURE, RunLog
from nemo_rl_moe.metrics.progress import Display
from nemo_rl_moe.policy.client import PolicyClient
from nemo_rl_moe.prepare import Prepared, prepare
from nemo_rl_moe.rollout.client import MegatronRollout
from nemo_rl_moe.sampler import Sampler


def launch(
    recipe: LoadedRecipe, cluster: Cluster | None = None, observer: Observer | None = None, quiet: bool = False
) -> list[Metrics]:
    """Check, then train, on `cluster` or on an embedded one. Returns every step's metrics."""
    display = Display(quiet)
    run = prepare(recipe, display.say)
    settings, layout = recipe.settings, run.spec.layout
    log = RunLog(Path(os.path.expanduser(settings["logger"]["log_dir"])), recipe.shown)
    if log.moved_to:
        display.say(f"The earlier run's metrics are now in {log.moved_to}.")
    rewards = {source.reward for source in sources(recipe, "train") + sources(recipe, "validation")}
    with contextlib.ExitStack() as stack:
        scorer = stack.enter_context(contextlib.closing(Scorer(settings["env"], rewards)))
        display.say(f"Starting {layout} on {settings['cluster']['device']}, in an embedded Ray on loopback.")
        cluster = cluster or stack.enter_context(open_cluster(layout.ranks, settings["cluster"]["device"]))
        stack.callback(display.stop)
        try:
            ranks = cluster.start(run.spec)
            _describe(run, ranks, display)
            sampler = Sampler(settings, MegatronRollout(ranks, layout), run.tokenizer, scorer)
            display.start(run.steps)
            history = Loop(
                run.prompts, run.validation, sampler, PolicyClient(ranks, run.spec), log, display, observer
            ).run()
            peak = max(ranks.call("peak_bytes", [()] * layout.ranks))
        except WorkerError as error:
            with contextlib.suppress(OSError):
                (log.folder / FAILURE).write_text(error.details, encoding="utf-8")
            raise RunError(f"{error}\n  Details: {log.folder / FAILURE}") from None
    if too_long := run.prompts.position.too_long:
        display.say(f"warning: {too_long} prompts were over {run.prompts.longest} tokens, and skipped.")
    display.say(
        f"Done: {len(history)} steps, reward {history[0]['train/reward']:.3f} -> {history[-1]['train/reward']:.3f}, "
        f"peak {peak / 2**30:.2f} GiB a rank. Metrics: {log.path}"
    )
    return history


def _describe(run: Prepared, ranks: Ranks, display: Display) -> None:
    built = ranks.call("describe", [()] * run.spec.layout.ranks)
    name = run.plan.recipe.shown["policy"]["model_name"]
    display.say(f"Model: {name}; rank 0 holds {built[0].parameters:,} parameters and trains {built[0].trainable:,}.")
    if experts := next((each.experts for each in built if each.experts), None):
        setting = run.plan.backend["moe_grouped_gemm"]
        why = f"the default of {setting.source}" if setting.origin == "model" else f"stated: {setting.source}"
        display.say(f"Experts: {experts}, because moe_grouped_gemm is {show(setting.value)} ({why}).")
