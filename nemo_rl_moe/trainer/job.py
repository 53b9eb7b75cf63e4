"""Build the training loop on new workers and run it, restarting if the workers fail."""

import contextlib
import logging
import shlex
import statistics
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from nemo_rl_moe.checkpoint.manifest import Checkpoint
from nemo_rl_moe.cluster.workers import Launcher, WorkerGroup
from nemo_rl_moe.config.validation import show
from nemo_rl_moe.errors import EngineError, RunError, WorkerError
from nemo_rl_moe.metrics.curves import headline
from nemo_rl_moe.metrics.diagnosis import Diagnosis
from nemo_rl_moe.metrics.log import RunLog
from nemo_rl_moe.metrics.terminal import ProgressBar, percent
from nemo_rl_moe.metrics.throughput import Throughput
from nemo_rl_moe.metrics.trackers import Trackers
from nemo_rl_moe.policy.worker import WorkerInfo
from nemo_rl_moe.trainer.algorithms import start_algorithm
from nemo_rl_moe.trainer.callbacks import Callback, Callbacks
from nemo_rl_moe.trainer.checkpoint_manager import CheckpointManager
from nemo_rl_moe.trainer.collectors import CollectorFactory
from nemo_rl_moe.trainer.headroom import Headroom
from nemo_rl_moe.trainer.loop import AlgorithmSetup, Loop
from nemo_rl_moe.trainer.policy import Policy
from nemo_rl_moe.trainer.prepare import Prepared
from nemo_rl_moe.trainer.profiling import Profiler
from nemo_rl_moe.trainer.recorder import Observer, Recorder
from nemo_rl_moe.trainer.restarts import Restarts
from nemo_rl_moe.trainer.roles import start_roles
from nemo_rl_moe.trainer.stopping import Progress, Stopping, out_of_data, why_finished
from nemo_rl_moe.types import Metrics

logger = logging.getLogger(__name__)


@dataclass
class Job:
    """A training run, with the state that outlasts a restart of its workers."""

    checkpoints: CheckpointManager
    log: RunLog
    collector: CollectorFactory
    trackers: Trackers
    cluster: Launcher
    profiler: Profiler
    stop: threading.Event
    bar: ProgressBar
    observer: Observer | None
    callbacks: Sequence[Callback]
    launched: float

    @property
    def run(self) -> Prepared:
        return self.checkpoints.run

    def run_with_restarts(self, checkpoint: Checkpoint | None) -> list[Metrics]:
        restarts = Restarts(self.run.resolved.recipe, self.log, self.stop)
        try:
            while True:
                try:
                    with contextlib.ExitStack() as stack:
                        stack.callback(self.bar.stop)
                        return self._attempt(checkpoint, restarts, stack)
                except WorkerError as error:
                    restarts.allow(error)
                checkpoint = self.checkpoints.find(lambda: self.cluster)
        except (WorkerError, EngineError) as error:
            raise RunError(restarts.describe(error) + self._how_to_resume()) from error.__cause__
        except KeyboardInterrupt:
            raise RunError(f"Aborted.{self._how_to_resume()}") from None

    def _how_to_resume(self) -> str:
        step = self.checkpoints.saved_step
        if step is None:
            return ""
        return f"\n  Run the same command again to resume after step {step}."

    def _attempt(
        self, checkpoint: Checkpoint | None, restarts: Restarts, stack: contextlib.ExitStack
    ) -> list[Metrics]:
        run, progress = self.run, Progress.of(checkpoint)
        headroom = Headroom(run)
        workers = WorkerGroup(self.cluster.start(run.spec, headroom.warn_if_short), run.spec)
        built = workers.describe()
        _describe(run, built)
        if checkpoint:
            workers.restore(checkpoint)
        roles = start_roles(run.roles, self.cluster, workers)
        self.checkpoints.restore_roles(roles, checkpoint)
        if moved_to := self.log.begin(run.resolved.recipe.shown, progress.metrics):
            logger.info(f"Earlier metrics are now in {moved_to}.")

        recorder = Recorder(
            self.log,
            self.trackers,
            self.bar,
            Diagnosis(self.log.steps()),
            Throughput(headroom.case, built[0].gpu),
            samples_to_save=run.resolved.settings["logger"]["num_samples_to_save"],
            after_first_step=lambda: headroom.compare(workers),
            observer=self.observer,
        )
        policy = Policy(workers, progress.step, keep_gradients=self.observer is not None)
        setup = AlgorithmSetup(
            run,
            policy,
            roles,
            recorder,
            checkpoint,
            progress,
            self.cluster,
            lambda engine: self.collector(engine, roles),
            restarts.allow,
            stack,
        )
        algorithm = start_algorithm(setup)
        stopping = Stopping(run, self.stop, self.launched)
        callbacks = Callbacks(self.callbacks, self.checkpoints, self.stop)
        loop = Loop(algorithm, self.checkpoints, stopping, callbacks, self.profiler)
        self.bar.start(run.steps, progress.step)
        progress = loop.run(progress)
        self.bar.stop()
        self._sum_up(progress, algorithm.rows.skipped, recorder, lambda: headroom.measured(workers))
        return recorder.history

    def _sum_up(
        self, last: Progress, skipped: str, recorder: Recorder, peak: Callable[[], float]
    ) -> None:
        run, history, reason = self.run, recorder.history, why_finished(self.run, last)
        if not reason and not self.stop.is_set():  # the data ran out inside a step
            reason = out_of_data(run, last.step)
        if reason and last.step < run.algorithm.max_num_steps:
            logger.info(f"Ending: {reason}")
        if skipped:
            logger.warning(f"prompts were skipped: {skipped}.")
        if not reason:
            logger.info(f"Stopped early.{self._how_to_resume()}")
        elif history:
            name = headline(history[0])
            first, final = history[0][f"train/{name}"], history[-1][f"train/{name}"]
            change = f"{first:.3f} -> {final:.3f}" if len(history) > 1 else f"{final:.3f}"
            speed = statistics.median(m["timing/train/tokens_per_sec_per_gpu"] for m in history)
            unscored = statistics.fmean(m.get("train/unscored", 0.0) for m in history)
            left_out = f" with {percent(unscored)} of the episodes unscored" if unscored else ""
            logger.info(
                f"Done: {len(history)} steps, {name} {change}{left_out}, "
                f"{speed:,.0f} tokens a second and a peak of {peak():.2f} GiB a rank. "
                f"Metrics: {self.log.path}"
            )
        if kinds := [finding.kind for finding in recorder.diagnosis.findings]:
            command = f"nemo-rl-moe diagnose {shlex.quote(str(self.log.folder))}"
            logger.info(f"This run has findings ({', '.join(kinds)}). See `{command}`.")


def _describe(run: Prepared, built: list[WorkerInfo]) -> None:
    name, first = run.resolved.recipe.shown["policy"]["model_name"], built[0]
    logger.info(
        f"Model: {name}; rank 0 holds {first.parameters:,} parameters and trains "
        f"{first.trainable:,}."
    )
    if first.gpu:
        logger.info(f"It computes with {first.kernels}.")
    experts = next((each.experts for each in built if each.experts), None)
    if experts is None:
        return
    setting = run.resolved.backend["moe_grouped_gemm"]
    why = f"stated: {setting.source}"
    if setting.origin == "model":
        why = f"the default of {setting.source}"
    logger.info(f"Experts: {experts}, because moe_grouped_gemm is {show(setting.value)} ({why}).")
    if setting.value:
        logger.info(f"Their products: {first.products}.")
