"""Put a run together from a recipe, run it, and start it again where its workers fail."""

import contextlib
import functools
import os
import statistics
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from nemo_rl_moe.batch import Launcher
from nemo_rl_moe.checkpoint.manifest import Checkpoint
from nemo_rl_moe.cluster.actors import open_cluster
from nemo_rl_moe.cluster.attach import attach
from nemo_rl_moe.cluster.in_process import driver_environment, open_in_process
from nemo_rl_moe.config.loading import LoadedRecipe
from nemo_rl_moe.config.validation import show
from nemo_rl_moe.envs.scoring import Scorer
from nemo_rl_moe.errors import RunError, WorkerError
from nemo_rl_moe.headroom import Headroom
from nemo_rl_moe.keeper import Keeper, Progress
from nemo_rl_moe.loop import Loop, Metrics, Observer, why_finished
from nemo_rl_moe.metrics.log import RunLog
from nemo_rl_moe.metrics.progress import Display
from nemo_rl_moe.metrics.throughput import Throughput
from nemo_rl_moe.metrics.trackers import Trackers
from nemo_rl_moe.policy.client import PolicyClient
from nemo_rl_moe.prepare import Prepared, prepare
from nemo_rl_moe.process import sole_use, stop_requests
from nemo_rl_moe.rollout.client import MegatronRollout
from nemo_rl_moe.sampler import Sampler
from nemo_rl_moe.worker import Built


def launch(
    recipe: LoadedRecipe, cluster: Launcher | None = None, observer: Observer | None = None, quiet: bool = False
) -> list[Metrics]:
    """Check, then train or resume, on `cluster` or on the recipe's. Returns the metrics of the steps that it ran."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(driver_environment(recipe.settings))
        display = Display(quiet, with_bar=not recipe.settings["cluster"]["in_process"])  # it would garble a debugger
        run = prepare(recipe, display.say)
        settings, keeper = recipe.settings, Keeper(run, display.say)
        log = RunLog(Path(os.path.expanduser(settings["logger"]["log_dir"])))
        stack.enter_context(sole_use(log.folder, "logger.log_dir"))
        if keeper.store is None:
            display.say("checkpointing.enabled is false, so the trained weights will not be kept.")
        elif keeper.store.folder.resolve() != log.folder.resolve():
            stack.enter_context(sole_use(keeper.store.folder, "checkpointing.checkpoint_dir"))
        launcher = on_demand(cluster, stack, run, keeper.store.folder if keeper.store else None, display)
        checkpoint = keeper.find(launcher)
        if checkpoint and (reason := why_finished(settings["grpo"], keeper.run.prompts, Progress.of(checkpoint))):
            display.say(f"Nothing to do: {reason}")
            return []
        scorer = stack.enter_context(contextlib.closing(Scorer(recipe, display.say)))
        trackers = Trackers(recipe, log.folder, Progress.of(checkpoint).step, stack, display.say)
        cluster = launcher()
        stop = stack.enter_context(stop_requests(display.say))
        return _Session(cluster, keeper, scorer, log, trackers, display, stop, observer).with_restarts(checkpoint)


def on_demand(
    given: Launcher | None, stack: contextlib.ExitStack, run: Prepared, checkpoints: Path | None, display: Display
) -> Callable[[], Launcher]:
    """Opens the recipe's cluster at the first call, so that whatever is refused before that costs no start."""
    return functools.cache(lambda: given or stack.enter_context(cluster_for(run, checkpoints, display)))


def cluster_for(
    run: Prepared, checkpoints: Path | None, display: Display
) -> contextlib.AbstractContextManager[Launcher]:
    cfg, layout = run.plan.settings["cluster"], run.spec.layout
    if cfg["in_process"]:
        display.say(f"Starting {layout} on {cfg['device']}, in this process.")
        return open_in_process(cfg["device"])
    if (address := run.plan.cluster_address) is None:
        display.say(f"Starting {layout} on {cfg['device']}, in an embedded Ray on loopback.")
        return open_cluster(layout.ranks, cfg["device"])
    display.say(f"Starting {layout} on {cfg['device']}, on the Ray cluster at {address}.")
    return attach(address, cfg, run.spec.weights, checkpoints, display.say)


@dataclass
class _Session:
    cluster: Launcher
    keeper: Keeper
    scorer: Scorer
    log: RunLog
    trackers: Trackers
    display: Display
    stop: threading.Event
    observer: Observer | None

    def with_restarts(self, checkpoint: Checkpoint | None) -> list[Metrics]:
        allowed, restarts = self.keeper.run.plan.get("cluster.max_restarts"), 0
        redact = self.keeper.run.plan.recipe.redact
        while True:
            try:
                return self._attempt(checkpoint)
            except WorkerError as error:
                kept_in = self.log.keep_failure(redact(f"{error}\n{error.details}"))
                message = f"{redact(str(error))}\n  Details: {kept_in}"
                if restarts == allowed or self.stop.is_set():
                    raise RunError(message + self._how_to_resume()) from error.__cause__
                restarts += 1
                self.display.say(f"warning: {message}\nRestarting the workers ({restarts} of {allowed}).")
            except KeyboardInterrupt:
                raise RunError(f"Aborted.{self._how_to_resume()}") from None
            finally:
                self.display.stop()
            checkpoint = self.keeper.find(lambda: self.cluster)

    def _how_to_resume(self) -> str:
        step = self.keeper.saved_step
        return "" if step is None else f"\n  Run the same command again to resume after step {step}."

    def _attempt(self, checkpoint: Checkpoint | None) -> list[Metrics]:
        run, say, progress = self.keeper.run, self.display.say, Progress.of(checkpoint)
        headroom = Headroom(run, say)
        ranks, everyone = self.cluster.start(run.spec, headroom.warn_if_short), run.spec.layout.ranks
        built = ranks.call("describe", [()] * everyone)
        _describe(run, built, self.display)
        if checkpoint:
            ranks.call("restore", [(checkpoint,)] * everyone)
        if moved_to := self.log.begin(run.plan.recipe.shown, progress.metrics):
            say(f"Earlier metrics are now in {moved_to}.")
        run.prompts.position = replace(progress.position)
        sampler = Sampler(run.plan.settings, MegatronRollout(ranks, run.spec.layout), run.decoder(say), self.scorer)
        policy = PolicyClient(ranks, run.spec)
        self.display.start(run.steps, progress.step)
        loop = Loop(
            run.prompts,
            run.validation,
            sampler,
            policy,
            self.keeper,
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
            say(f"warning: prompts were skipped: {run.prompts.skipped}.")
        if self.stop.is_set():
            say(f"Stopped early.{self._how_to_resume()}")
        elif history:
            peak, rewards = headroom.measured(ranks), [m["train/reward"] for m in history]
            speed = statistics.median(m["timing/train/tokens_per_sec_per_gpu"] for m in history)
            say(
                f"Done: {len(history)} steps, reward {rewards[0]:.3f} -> {rewards[-1]:.3f}, "
                f"{speed:,.0f} tokens a second and a peak of {peak:.2f} GiB a rank. Metrics: {self.log.path}"
            )
        return history


def _describe(run: Prepared, built: list[Built], display: Display) -> None:
    name = run.plan.recipe.shown["policy"]["model_name"]
    display.say(f"Model: {name}; rank 0 holds {built[0].parameters:,} parameters and trains {built[0].trainable:,}.")
    if experts := next((each.experts for each in built if each.experts), None):
        setting = run.plan.backend["moe_grouped_gemm"]
        why = f"the default of {setting.source}" if setting.origin == "model" else f"stated: {setting.source}"
        display.say(f"Experts: {experts}, because moe_grouped_gemm is {show(setting.value)} ({why}).")
        if setting.value:
            display.say(f"Their products: {built[0].products}.")
