"""Sample a small batch, and score it on the trainer while one thing at a time is changed.

The weights are changed while the engine's routes and top-k and top-p sets are replayed. Otherwise
any change, however small, would flip some of those, and be blamed for what the flips do.
"""

import contextlib
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from nemo_rl_moe.algorithms.loss import Outputs
from nemo_rl_moe.checks.check import check
from nemo_rl_moe.cluster.engine_group import EngineGroup
from nemo_rl_moe.cluster.in_process import driver_environment
from nemo_rl_moe.cluster.workers import Launcher, WorkerGroup
from nemo_rl_moe.config.loading import LoadedRecipe
from nemo_rl_moe.errors import InputError
from nemo_rl_moe.models.choices import longest_without_a_choice
from nemo_rl_moe.policy import mismatch as on_ranks
from nemo_rl_moe.spec.engine import adapted
from nemo_rl_moe.spec.resolved import ResolvedConfig
from nemo_rl_moe.trainer.engines import open_group
from nemo_rl_moe.trainer.evaluation import open_model
from nemo_rl_moe.trainer.launch import on_demand
from nemo_rl_moe.trainer.mismatch.verdict import (
    BEYOND_ROUNDING,
    REPLAY_ROUTES,
    REPLAY_SETS,
    Mismatch,
    indexer_rounding_size,
    remedy,
    rounding_size,
    split_remainder,
)
from nemo_rl_moe.trainer.packing import pack
from nemo_rl_moe.trainer.policy import share_of_other_keys
from nemo_rl_moe.trainer.prepare import Prepared, prepare
from nemo_rl_moe.trainer.scoring import score
from nemo_rl_moe.types import SAMPLING_SET, Request, TimeSlice, TrainGroup, sampling_of

logger = logging.getLogger(__name__)

_MOST_PROMPTS, _MOST_TOKENS = 32, 64  # unless there are more replicas than prompts
Values = NDArray[np.float32]


def diagnose_mismatch(
    recipe: LoadedRecipe, folder: Path | None = None, cluster: Launcher | None = None
) -> Mismatch:
    """Measure the mismatch of the checkpoint in `folder`, or else of the base model."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(driver_environment(recipe.settings))
        recording = _recording(recipe.for_command("diagnose --mismatch"))
        run = prepare(recording, training=False, checkpoint=folder)
        launcher = on_demand(cluster, stack, run, None)
        run, checkpoint = open_model(run, folder, launcher)
        workers = WorkerGroup(launcher().start(run.spec), run.spec)
        engine = stack.enter_context(open_group(run, launcher(), workers))
        engine.start()
        engine.update_weights()
        if checkpoint:  # by a second update, as in training, so that stale weights would show
            workers.restore(checkpoint)
            engine.update_weights()
        return Experiment(run, engine, replace(run.resolved, recipe=recipe)).measure()


def _recording(recipe: LoadedRecipe) -> LoadedRecipe:
    """The recipe with the engine recording its sets, and its routes too where it can."""
    recipe = recipe.with_overrides([f"{REPLAY_SETS}=true"])
    resolved = ResolvedConfig.of(with_routes := recipe.with_overrides([f"{REPLAY_ROUTES}=true"]))
    return recipe if any(finding.blocks for finding in check(resolved)) else with_routes


def _filtered_and_not(outputs: Outputs) -> Tensor:
    return outputs.logprobs().T


def _change(before: Values, after: Values) -> float:
    return float(np.abs(after - before).mean())


class Experiment:
    """One batch of samples, and the passes over it. `stated` is the recipe as the user gave it."""

    def __init__(self, run: Prepared, engine: EngineGroup, stated: ResolvedConfig) -> None:
        self.spec, self.engine, self.workers, self.stated = run.spec, engine, engine.policy, stated
        self.sampling = sampling_of(run.spec.settings["policy"]["generation"])
        self.time_slice = TimeSlice(math.inf, self.sampling, 0)
        self.groups = self._sample(run)
        self.episodes = [group.episodes[0] for group in self.groups]
        self.sampled = np.concatenate([episode.logprobs for episode in self.episodes])
        self.has_routes = run.spec.replays_routes
        self.trains_on_routes = self.has_routes and stated.get(REPLAY_ROUTES)

    def _sample(self, run: Prepared) -> list[TrainGroup]:
        """Sample once for each prompt, as samples of one prompt could route it differently."""
        replicas = self.engine.replicas
        count = max(min(run.algorithm.rows_per_step, _MOST_PROMPTS), replicas)
        prompts = [prompt.tokens for prompt in run.prompts.draw(count) if len(prompt.tokens)]
        if not prompts:
            raise InputError("data.train has no prompt to sample from; see `nemo-rl-moe data`.")
        logger.info(f"Sampling {len(prompts)} completions.")
        # Indexers cannot disagree until a sequence has more keys than they take.
        dense = longest_without_a_choice(run.resolved.layers) or 0
        numbered = [
            (n, Request(prompt, (n,), range(1), _MOST_TOKENS + max(dense - len(prompt), 0)))
            for n, prompt in enumerate(prompts)
        ]
        by_replica = [dict(numbered[replica::replicas]) for replica in range(replicas)]
        ended = self.engine.generate(by_replica, self.time_slice)
        self.engine.raise_any_fault()
        return [TrainGroup(prompt, ended[n], [1.0]) for n, prompt in enumerate(prompts)]

    def measure(self) -> Mismatch:
        logger.info(f"Scoring their {len(self.sampled):,} tokens on the trainer.")
        trains_on_sets = self.stated.get(REPLAY_SETS)
        trained = self._score(self.trains_on_routes, trains_on_sets)[:, 0]
        other_keys = self._indexer_disagreement()
        first_layer, shows_layers = self._first_layer(self._worst_episode(trained))
        policy, merged, alike = self._with_the_engines_weights()
        with self._noise():
            disturbed = self._score()
        own_routes = self._score(routes=False) if self._would_route_itself else alike
        own_sets = alike if trains_on_sets else self._score(sets=False)

        cut = self._as_the_engine_cut(alike)
        remainder = _change(cut(alike), self.sampled)
        flips = _change(cut(alike), cut(self._with_flips())) if self.spec.has_indexers else None
        causes = {
            "quantisation": _change(cut(merged), cut(alike)),
            "adapter_merge": _change(cut(policy), cut(merged)),
            "sampling_mask": _change(cut(alike), own_sets[:, 0]),
            "routing": _change(cut(alike), cut(own_routes)),
            **split_remainder(remainder, _change(cut(alike), cut(disturbed)), flips),
        }
        causes = dict(sorted(causes.items(), key=lambda each: -each[1]))
        return Mismatch(
            total=_change(trained, self.sampled),
            causes=causes,
            first_layer=first_layer,
            tokens=len(self.sampled),
            shows_layers=shows_layers,
            shows_routes=self.has_routes or not self.spec.fields.num_moe_experts,
            indexer_disagreement=other_keys,
            **remedy(causes, self.stated)._asdict(),
        )

    @property
    def _would_route_itself(self) -> bool:
        return self.has_routes and not self.trains_on_routes

    def _indexer_disagreement(self) -> float | None:
        if not (self.spec.has_indexers and self.has_routes):
            return None
        shares, layout = pack(self.groups, self.spec, {}, at_least=0), self.spec.layout
        arguments = [(shares[layout.dp_of(r)], self.trains_on_routes) for r in range(layout.ranks)]
        counts = self.workers.ranks.call(on_ranks.compare_choices, arguments)
        compared, differing = np.sum(counts, axis=0).tolist()
        return share_of_other_keys(compared, differing) if compared else None

    def _with_flips(self) -> Values:
        """Score with the indexers' scores disturbed, as much as rounding disturbs either side's."""
        self._on_every_rank(on_ranks.disturb_indexers, indexer_rounding_size(self.spec))
        scores = self._score()
        self._on_every_rank(on_ranks.add_noise, 0)
        return scores

    def _with_the_engines_weights(self) -> tuple[Values, Values, Values]:
        """Score with the policy's weights, then with adapters merged, and then quantised too."""
        engine = self.spec.engine
        policy = merged = self._score()
        if adapted(self.stated).keys() - engine.unmerged:
            self._on_every_rank(on_ranks.merge_adapters)
            merged = self._score()
        if not (engine.fp8 or self.spec.fields.moe_expert_precision):
            return policy, merged, merged
        self._on_every_rank(on_ranks.quantise_as_the_engine)
        return policy, merged, self._score()

    def _as_the_engine_cut(self, scores: Values) -> Callable[[Values], Values]:
        """Return a function that picks from a pass's result the values under the engine's cut.

        Where a set was too large to record, the trainer has cut by itself. The engine may have cut
        alike or not at all, so whichever fits those tokens better is taken.
        """
        is_uncut = np.zeros(len(scores), np.bool_)
        if self.sampling.truncates:
            sets = np.concatenate([episode.columns[SAMPLING_SET] for episode in self.episodes])
            is_unknown = (sets >= 0).all(axis=1)
            if_cut, if_not = np.abs(scores - self.sampled[:, None])[is_unknown].sum(axis=0)
            is_uncut = is_unknown & (if_not < if_cut)
        return lambda each: np.where(is_uncut, each[:, 1], each[:, 0])

    def _score(self, routes: bool = True, sets: bool = True) -> Values:
        """Return [token, 2]: the log-probabilities after top-k and top-p, and unfiltered."""
        groups = self.groups
        if not sets:
            groups = [replace(g, episodes=[replace(g.episodes[0], columns={})]) for g in groups]
        replay = routes and self.has_routes
        scored = score(self.workers, groups, _filtered_and_not, self.sampling, replay)
        return np.concatenate([values for (values,) in scored])

    def _worst_episode(self, trained: Values) -> int:
        ends = np.cumsum([len(episode.tokens) for episode in self.episodes])
        gaps = np.split(np.abs(trained - self.sampled), ends[:-1])
        return int(np.argmax([each.mean() for each in gaps]))

    def _first_layer(self, number: int) -> tuple[int | None, bool]:
        """The first layer that differs on an episode, and whether the engine showed its layers."""
        group, theirs = self._engine_layers(number)
        if not theirs:
            return None, False
        ours = self._policy_layers(group)
        with self._noise():
            disturbed = self._policy_layers(group)

        def distance(layers: on_ranks.Layers, index: int) -> float:
            lengths = np.linalg.norm(ours[index], axis=1)
            return float((np.linalg.norm(layers[index] - ours[index], axis=1) / lengths).mean())

        for index in sorted(theirs):
            if not distance(theirs, index) <= BEYOND_ROUNDING * distance(disturbed, index):
                return index, True
        return None, True

    def _engine_layers(self, number: int) -> tuple[TrainGroup, on_ranks.Layers]:
        """Prefill an episode on its replica. Returns it with that pass's routes, and the layers."""
        engine, group, episode = self.engine, self.groups[number], self.episodes[number]
        tokens = np.concatenate([group.prompt, episode.tokens[:-1]])
        rows = slice(len(group.prompt) - 1, len(tokens))
        # Every replica takes part, as their experts may be shared.
        arguments = Request(tokens, (0,), range(1), 1), self.time_slice, rows
        assert engine.ranks is not None
        by_rank = engine.ranks.call(on_ranks.engine_layers, [arguments] * engine.size)
        engine.raise_any_fault()
        layers: on_ranks.Layers = {}
        for replica, (episodes, own) in zip(engine.replica_of_rank, by_rank, strict=True):
            if replica == number % engine.replicas:
                layers |= own
                episode = replace(episode, routes=episodes[0].routes) if episodes else episode
        return replace(group, episodes=[replace(episode, columns={})]), layers

    def _policy_layers(self, group: TrainGroup) -> on_ranks.Layers:
        shares, layout = pack([group], self.spec, {}, at_least=0), self.spec.layout
        arguments = [(shares[layout.dp_of(r)], self.trains_on_routes) for r in range(layout.ranks)]
        parts = defaultdict(list)
        for own in self.workers.ranks.call(on_ranks.policy_layers, arguments):
            for index, hidden in own.items():
                parts[index].append(hidden)
        return {index: np.sum(each, axis=0) for index, each in parts.items()}

    @contextlib.contextmanager
    def _noise(self) -> Iterator[None]:
        """Disturb the trainer during the block, as much as rounding disturbs either side."""
        self._on_every_rank(on_ranks.add_noise, rounding_size(self.spec))
        yield
        self._on_every_rank(on_ranks.add_noise, 0)

    def _on_every_rank(self, function: Callable[..., None], *arguments: Any) -> None:
        self.workers.ranks.call(function, [arguments] * self.spec.layout.ranks)
