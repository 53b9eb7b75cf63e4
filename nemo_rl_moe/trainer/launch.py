"""Check a recipe, lock its folders, open its cluster, and run it."""

import contextlib
import functools
import gc
import logging
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from nemo_rl_moe.cluster.actors import open_cluster
from nemo_rl_moe.cluster.attach import attach
from nemo_rl_moe.cluster.in_process import driver_environment, open_in_process
from nemo_rl_moe.cluster.workers import Launcher
from nemo_rl_moe.config.loading import LoadedRecipe
from nemo_rl_moe.metrics.log import RunLog
from nemo_rl_moe.metrics.terminal import ProgressBar, terminal
from nemo_rl_moe.metrics.trackers import Trackers
from nemo_rl_moe.trainer.callbacks import Callback
from nemo_rl_moe.trainer.checkpoint_manager import CheckpointManager
from nemo_rl_moe.trainer.collectors import open_collectors
from nemo_rl_moe.trainer.job import Job
from nemo_rl_moe.trainer.prepare import Prepared, prepare
from nemo_rl_moe.trainer.process import sole_use, stop_requests
from nemo_rl_moe.trainer.profiling import Profiler
from nemo_rl_moe.trainer.recorder import Observer
from nemo_rl_moe.trainer.stopping import Progress, why_finished
from nemo_rl_moe.types import Metrics

logger = logging.getLogger(__name__)


def launch(
    recipe: LoadedRecipe,
    cluster: Launcher | None = None,
    observer: Observer | None = None,
    quiet: bool = False,
    callbacks: Sequence[Callback] = (),
) -> list[Metrics]:
    """Check, then train or resume, on `cluster` or on the recipe's.

    Returns the metrics of the steps that it ran.
    """
    settings = recipe.settings
    with contextlib.ExitStack() as stack:
        stack.enter_context(driver_environment(settings))
        console = stack.enter_context(terminal(quiet))
        log = RunLog(Path(os.path.expanduser(settings["logger"]["log_dir"])))
        stack.enter_context(log.keeping_messages())
        checkpoints = CheckpointManager(prepare(recipe))
        launched = time.monotonic()
        if not gc.get_freeze_count():
            gc.freeze()  # so that collections skip the libraries' objects and the data
            stack.callback(gc.unfreeze)

        folder = checkpoints.store.folder if checkpoints.store else None
        stack.enter_context(sole_use(log.folder, "logger.log_dir"))
        stack.enter_context(log.keeping_the_error())
        if folder is None:
            logger.info("checkpointing.enabled is false, so the trained weights will not be kept.")
        elif folder.resolve() != log.folder.resolve():
            stack.enter_context(sole_use(folder, "checkpointing.checkpoint_dir"))

        launcher = on_demand(cluster, stack, checkpoints.run, folder)
        checkpoint = checkpoints.find(launcher)
        progress = Progress.of(checkpoint)
        if checkpoint and (reason := why_finished(checkpoints.run, progress)):
            logger.info(f"Nothing to do: {reason}")
            return []

        profiler = Profiler(checkpoints.run, log.folder)
        job = Job(
            checkpoints=checkpoints,
            log=log,
            collector=stack.enter_context(open_collectors(checkpoints.run)),
            trackers=Trackers(recipe, log.folder, progress.step, stack),
            cluster=profiler.watching(launcher()),
            profiler=profiler,
            stop=stack.enter_context(stop_requests()),  # after Ray has set its own handlers
            # A bar would garble a debugger.
            bar=ProgressBar(console, as_lines=settings["cluster"]["in_process"]),
            observer=observer,
            callbacks=callbacks,
            launched=launched,
        )
        return job.run_with_restarts(checkpoint)


def on_demand(
    given: Launcher | None, stack: contextlib.ExitStack, run: Prepared, checkpoints: Path | None
) -> Callable[[], Launcher]:
    """Return a function that opens the cluster on first use, so a refused run never starts it."""
    return functools.cache(lambda: given or stack.enter_context(cluster_for(run, checkpoints)))


def cluster_for(
    run: Prepared, checkpoints: Path | None
) -> contextlib.AbstractContextManager[Launcher]:
    cfg, address = run.resolved.settings["cluster"], run.resolved.cluster_address
    placement = run.resolved.placement
    starting = f"Starting {run.spec.layout} on {cfg['device']}"
    if cfg["in_process"]:
        logger.info(f"{starting}, in this process.")
        return open_in_process(cfg["device"])
    if address is None:
        logger.info(f"{starting}, in an embedded Ray on loopback.")
        engine_ranks = placement.non_colocated.ranks if placement.non_colocated else 0
        role_ranks = [pool.ranks for pool in placement.roles]
        return open_cluster(run.spec.layout.ranks, cfg["device"], engine_ranks, role_ranks)
    logger.info(f"{starting}, on the Ray cluster at {address}.")
    of_roles = [role.spec.weights for role in run.roles.values() if role.spec.weights]
    return attach(address, cfg, run.spec.weights, checkpoints, placement, of_roles)
