"""Start the recipe's generation engine, and check its log-probabilities against the policy's."""

import contextlib
import copy
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from nemo_rl_moe.algorithms.loss import filtered_logprobs
from nemo_rl_moe.cluster.engine_group import EngineGroup
from nemo_rl_moe.cluster.workers import Launcher, WorkerGroup
from nemo_rl_moe.errors import EngineError, EngineMismatch
from nemo_rl_moe.rollout.continuous import ContinuousEngine
from nemo_rl_moe.rollout.engine import Engine, Probe, SyncEngine
from nemo_rl_moe.spec.asynchrony import MaxStaleness
from nemo_rl_moe.spec.layout import Layout
from nemo_rl_moe.spec.policy_spec import PolicySpec
from nemo_rl_moe.trainer.prepare import Prepared
from nemo_rl_moe.trainer.scoring import score
from nemo_rl_moe.types import DataPosition, Sampling, TrainGroup

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def open_engine(
    run: Prepared,
    launcher: Launcher,
    workers: WorkerGroup,
    allow_restart: Callable[[EngineError], None],
) -> Iterator[Engine]:
    with open_group(run, launcher, workers) as group:
        yield SyncEngine(group, functools.partial(require_agreement, group), allow_restart)


def open_group(
    run: Prepared, launcher: Launcher, workers: WorkerGroup
) -> contextlib.AbstractContextManager[EngineGroup]:
    """The engine's ranks, which are not yet started, and which nothing checks."""
    engine = run.spec.engine
    if not engine.shares_weights:
        logger.info(f"Starting {engine.name}, {engine.start_clause()}.")
    return contextlib.closing(EngineGroup(launcher, workers, _non_colocated_spec(run)))


@contextlib.contextmanager
def running_ahead(engine: Engine, run: Prepared) -> Iterator[Engine]:
    """Wrap the engine to generate during training, if it is non-colocated and the run is async."""
    staleness = MaxStaleness.of(run.resolved.settings)
    if not (staleness.steps and run.resolved.placement.non_colocated):
        yield engine
        return
    assert isinstance(engine, SyncEngine)
    prompts = copy.copy(run.prompts)
    prompts.position = DataPosition()
    probe = prompts.draw(1)[0].tokens
    with contextlib.closing(ContinuousEngine(engine, staleness, probe)) as continuous:
        yield continuous


def _non_colocated_spec(run: Prepared) -> PolicySpec | None:
    """The spec of a non-colocated engine's ranks, or None if the engine is colocated."""
    spec, pool = run.spec, run.resolved.placement.non_colocated
    if pool is None:
        return None
    if resolved := run.resolved.engine_config:
        own = PolicySpec.of(resolved, None, spec.schedule, spec.stop_tokens)
        own = replace(own, tokenizer=spec.tokenizer, bucket_bytes=spec.bucket_bytes)
        own = replace(own, has_turns=spec.has_turns, longest_episode=spec.longest_episode)
        return replace(own, engine=spec.engine, trains=False)
    return replace(spec, layout=Layout(pool.ranks), trains=False)


def rounding_limit(spec: PolicySpec) -> float:
    """The mean difference in log-probability that rounding can explain."""
    if spec.engine.fp8:
        return 0.4
    if spec.fields.bf16 or spec.fields.moe_expert_precision or spec.engine.dtype != "float32":
        return 0.2
    # On a GPU, an engine's expert kernels may multiply float32 as TF32.
    return 1e-3 if spec.settings["cluster"]["device"] == "cpu" else 2e-2


def _gaps(workers: WorkerGroup, groups: Sequence[TrainGroup]) -> NDArray[np.float32]:
    """Each group's mean difference between the policy's and the sampled log-probabilities."""
    ours = score(workers, groups, filtered_logprobs, Sampling(), workers.spec.replays_routes)
    theirs = [[episode.logprobs for episode in group.episodes] for group in groups]
    pairs = zip(map(np.concatenate, ours), map(np.concatenate, theirs), strict=True)
    return np.array([np.abs(own - sampled).mean() for own, sampled in pairs])


def _applies_adapters(engine: EngineGroup, probe: Probe) -> bool:
    """Whether the engine follows the policy when both are given random adapters.

    The real ones cannot show that: a new adapter changes nothing, and a trained one perhaps less
    than rounding does. The random ones' effect depends on the model, so it is measured.
    """
    with engine.with_trial_adapters():
        gaps = _gaps(engine.policy, groups := probe())
    effects = _gaps(engine.policy, groups)  # the policy has its own adapters again
    is_small = gaps <= np.maximum(rounding_limit(engine.policy.spec), effects / 3)
    return bool((is_small & (gaps <= 1.5 * effects)).all())


def require_agreement(engine: EngineGroup, probe: Probe) -> None:
    """Stop if the policy and the engine give one replica's samples different probabilities."""
    workers = engine.policy
    advice = f"{engine.engine.mismatch_advice} `diagnose RECIPE --mismatch` looks for the cause."
    gaps = _gaps(workers, probe())
    limit, worst = rounding_limit(workers.spec), int(gaps.argmax())
    if not gaps[worst] <= limit:
        raise EngineMismatch(
            f"The engine does not compute the policy's model: after the weight update, the "
            f"log-probabilities of engine {worst} differ from the policy's by {gaps[worst]:.3g} on "
            f"average, and rounding explains at most {limit:g}.\n"
            f"  {advice}"
        )
    if engine.engine.unmerged and not _applies_adapters(engine, probe):
        raise EngineMismatch(
            "The engine does not apply the LoRA adapters that it is sent: its log-probabilities "
            f"do not follow the policy's when those change.\n  {advice}"
        )
    logger.info(
        f"The engine's log-probabilities are within {gaps[worst]:.1e} of the policy's "
        f"(limit {limit:g})."
    )
