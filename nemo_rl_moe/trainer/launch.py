"""Put a run together from a recipe, run it, and start it again where its workers fail."""

import contextlib
import functools
import logging
import os
import statistics
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from nemo_rl_moe.checkpoint.manifest import Checkpoint
from nemo_rl_moe.cluster.actors import open_cluster
from nemo_rl_moe.cluster.attach import attach
from nemo_rl_moe.cluster.in_process import driver_environment, open_in_process
from nemo_rl_moe.config.loading import LoadedRecipe
from nemo_rl_moe.config.validation import show
from nemo_rl_moe.errors import RunError, WorkerError
from nemo_rl_moe.metrics.log import RunLog
from nemo_rl_moe.metrics.terminal import ProgressBar, terminal
from nemo_rl_moe.metrics.throughput import Throughput
from nemo_rl_moe.metrics.trackers import Trackers
from nemo_rl_moe.policy.worker import WorkerInfo
from nemo_rl_moe.rewards.scorer import Scorer
from nemo_rl_moe.rollout.collector import Sampler
from nemo_rl_moe.rollout.engine import MegatronRollout
from nemo_rl_moe.trainer.checkpoint_manager import CheckpointManager, Progress
from nemo_rl_moe.trainer.headroom import Headroom
from nemo_rl_moe.trainer.loop import Loop, Metrics, Observer, why_finished
from nemo_rl_moe.trainer.policy import PolicyClient
from nemo_rl_moe.trainer.prepare import Prepared, prepare
from nemo_rl_moe.trainer.process import sole_use, stop_requests
from nemo_rl_moe.types import Launcher

logger = logging.getLogger(__name__)


def launch(
    recipe: LoadedRecipe,
    cluster: Launcher | None = None,
    observer: Observer | None = None,
    quiet: bool = False,
) -> list[Metrics]:
    """Check, then train or resume, on `cluster` or on the recipe's. Returns the metrics of the steps that it ran."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(driver_environment(recipe.settings))
        display = ProgressBar(
            stack.enter_context(terminal(quiet)), as_lines=recipe.settings["cluster"]["in_process"]
        )  # it would garble a debugger
        run = prepare(recipe)
        settings, checkpoints = recipe.settings, CheckpointManager(run)
        log = RunLog(Path(os.path.expanduser(settings["logger"]["log_dir"])))
        stack.enter_context(sole_use(log.folder, "logger.log_dir"))
        if checkpoints.store is None:
            logger.info("checkpointing.enabled is false, so the trained weights will not be kept.")
        elif checkpoints.store.folder.resolve() != log.folder.resolve():
            stack.enter_context(sole_use(checkpoints.store.folder, "checkpointing.checkpoint_dir"))
        launcher = on_demand(
            cluster, stack, run, checkpoints.store.folder if checkpoints.store else None
        )
        checkpoint = checkpoints.find(launcher)
        if checkpoint and (
            reason := why_finished(
                settings["grpo"], checkpoints.run.prompts, Progress.of(checkpoint)
            )
        ):
            logger.info(f"Nothing to do: {reason}")
            return []
        scorer = stack.enter_context(contextlib.closing(Scorer(recipe)))
        trackers = Trackers(recipe, log.folder, Progress.of(checkpoint).step, stack)
        cluster = launcher()
        stop = stack.enter_context(stop_requests())
        return _Session(
            cluster, checkpoints, scorer, log, trackers, display, stop, observer
        ).with_restarts(checkpoint)


def on_demand(
    given: Launcher | None, stack: contextlib.ExitStack, run: Prepared, checkpoints: Path | None
) -> Callable[[], Launcher]:
    """Opens the recipe's cluster at the first call, so that whatever is refused before that costs no start."""
    return functools.cache(lambda: given or stack.enter_context(cluster_for(run, checkpoints)))


def cluster_for(
    run: Prepared, checkpoints: Path | None
) -> contextlib.AbstractContextManager[Launcher]:
    cfg, layout = run.plan.settings["cluster"], run.spec.layout
    if cfg["in_process"]:
        logger.info(f"Starting {layout} on {cfg['device']}, in this process.")
        return open_in_process(cfg["device"])
    if (address := run.plan.cluster_address) is None:
        logger.info(f"Starting {layout} on {cfg['device']}, in an embedded Ray on loopback.")
        return open_cluster(layout.ranks, cfg["device"])
    logger.info(f"Starting {layout} on {cfg['device']}, on the Ray cluster at {address}.")
    return attach(address, cfg, run.spec.weights, checkpoints)


@dataclass
class _Session:
    cluster: Launcher
    checkpoints: CheckpointManager
    scorer: Scorer
    log: RunLog
    trackers: Trackers
    display: ProgressBar
    stop: threading.Event
    observer: Observer | None

    def with_restarts(self, checkpoint: Checkpoint | None) -> list[Metrics]:
        allowed, restarts = self.checkpoints.run.plan.get("cluster.max_restarts"), 0
        redact = self.checkpoints.run.plan.recipe.redact
        while True:
            try:
                return self._attempt(checkpoint)
            except WorkerError as error:
                kept_in = self.log.keep_failure(redact(f"{error}\n{error.details}"))
                message = f"{redact(str(error))}\n  Details: {kept_in}"
                if restarts == allowed or self.stop.is_set():
                    raise RunError(message + self._how_to_resume()) from error.__cause__
                restarts += 1
                logger.warning(f"{message}\nRestarting the workers ({restarts} of {allowed}).")
            except KeyboardInterrupt:
                raise RunError(f"Aborted.{self._how_to_resume()}") from None
            finally:
                self.display.stop()
            checkpoint = self.checkpoints.find(lambda: self.cluster)

    def _how_to_resume(self) -> str:
        step = self.checkpoints.saved_step
        return (
            "" if step is None else f"\n  Run the same command again to resume after step {step}."
        )

    def _attempt(self, checkpoint: Checkpoint | None) -> list[Metrics]:
        run, progress = self.checkpoints.run, Progress.of(checkpoint)
        headroom = Headroom(run)
        ranks, everyone = (
            self.cluster.start(run.spec, headroom.warn_if_short),
            run.spec.layout.ranks,
        )
        built = ranks.call("describe", [()] * everyone)
        _describe(run, built)
        if checkpoint:
            ranks.call("restore", [(checkpoint,)] * everyone)
        if moved_to := self.log.begin(run.plan.recipe.shown, progress.metrics):
            logger.info(f"Earlier metrics are now in {moved_to}.")
        run.prompts.position = replace(progress.position)
        sampler = Sampler(
            run.plan.settings, MegatronRollout(ranks, run.spec.layout), run.decoder(), self.scorer
        )
        policy = PolicyClient(ranks, run.spec)
        self.display.start(run.steps, progress.step)
        loop = Loop(
            run.prompts,
            run.validation,
            sampler,
            policy,
            self.checkpoints,
            self.log,
            self.trackers,
            self.display,
            self.stop,
            Throughput(headroom.case, built[0].gpu),
            self.observer,
        )
        history = loop.run(progress, after_first_step=lambda: headroom.compare(ranks))
        self.display.stop()
        if run.prompts.skipped:
            logger.warning(f"prompts were skipped: {run.prompts.skipped}.")
        if self.stop.is_set():
            logger.info(f"Stopped early.{self._how_to_resume()}")
        elif history:
            peak, rewards = headroom.measured(ranks), [m["train/reward"] for m in history]
            speed = statistics.median(m["timing/train/tokens_per_sec_per_gpu"] for m in history)
            logger.info(
                f"Done: {len(history)} steps, reward {rewards[0]:.3f} -> {rewards[-1]:.3f}, "
                f"{speed:,.0f} tokens a second and a peak of {peak:.2f} GiB a rank. Metrics: {self.log.path}"
            )
        return history


def _describe(run: Prepared, built: list[WorkerInfo]) -> None:
    name = run.plan.recipe.shown["policy"]["model_name"]
    logger.info(
        f"Model: {name}; rank 0 holds {built[0].parameters:,} parameters and trains {built[0].trainable:,}."
    )
    if experts := next((each.experts for each in built if each.experts), None):
        setting = run.plan.backend["moe_grouped_gemm"]
        why = (
            f"the default of {setting.source}"
            if setting.origin == "model"
            else f"stated: {setting.source}"
        )
        logger.info(
            f"Experts: {experts}, because moe_grouped_gemm is {show(setting.value)} ({why})."
        )
        if setting.value:
            logger.info(f"Their products: {built[0].products}.")
