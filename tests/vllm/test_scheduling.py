"""Replicas of the oldest and newest official vLLM, with a batch in flight between steps.

That is how vLLM runs on a GPU. Every token's log-probability and routed experts are held to
Transformers, under the weights that the token names.
"""

import contextlib
import dataclasses
import itertools
import math
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache
from transformers.core_model_loading import revert_weight_conversion

from nemo_rl_moe.config.loading import read_recipe
from nemo_rl_moe.engines.vllm import backend
from nemo_rl_moe.engines.vllm.backend import VllmBackend
from nemo_rl_moe.engines.vllm.install import PYTHON_VARIABLE
from nemo_rl_moe.engines.vllm.process import engine_arguments
from nemo_rl_moe.spec.asynchrony import MaxStaleness
from nemo_rl_moe.trainer.prepare import prepare
from nemo_rl_moe.types import RankInfo, Request, Sampling, TimeSlice
from tests.support.official_vllm import VERSIONS, interpreter, version_that_ran
from tests.support.rig import cfg
from tests.support.vllm import VLLM, send_whole, vllm_cfg

OLD, NEW = VERSIONS
LENGTH = 128
AS_ON_A_GPU = {
    "worker_cls": "watched_worker.Worker",
    "enable_return_routed_experts": True,
    "enable_prefix_caching": True,
    "block_size": 32,
    "max_num_batched_tokens": 64,  # so that prompts are prefilled in chunks
    "max_num_seqs": 16,
}
LAYOUTS = {
    "one": {},
    "tp": {"tensor_parallel_size": 2},
    "dp": {"expert_parallel_size": 2},  # two engines that share the experts
}


class Replica:
    """vLLM's processes, driven as the workers drive them, and a model for each weight version."""

    def __init__(self, spec, folder):
        self.spec, self.folder, self.models = spec, folder, []
        # A server dies with the thread that started it, so the threads last as long as the replica.
        self.pool = ThreadPoolExecutor()
        places = [RankInfo(rank, None, 1) for rank in range(spec.engine.layout.ranks)]
        self.ranks = [
            VllmBackend(SimpleNamespace(spec=spec, rank_info=place, device=torch.device("cpu")))
            for place in places
        ]

    def each(self, function, *columns):
        """Call it on all ranks at once, and give the results of the engines' leaders."""
        results = list(self.pool.map(function, self.ranks, *columns))
        faults = [rank.process.fault for rank in self.ranks if rank.process.fault]
        assert not faults, "\n".join(f"{each.summary}\n{each.details}" for each in faults)
        return [result for rank, result in zip(self.ranks, results, strict=True) if rank.is_leader]

    @property
    def version(self):
        return len(self.models) - 1

    def update(self):
        """Send new random weights, which have nothing in common with the last."""
        torch.manual_seed(len(self.models))
        config = AutoConfig.for_model(**self.spec.hf_config)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
        tensors = revert_weight_conversion(model, model.state_dict())
        self.models.append(model)

        self.each(lambda rank: send_whole(rank, tensors.__getitem__))

    def stop_at(self, tokens):
        for rank in self.ranks:
            rank.spec = dataclasses.replace(self.spec, stop_tokens=frozenset(tokens))

    def dealt(self, requests):
        """Each rank's requests. A second engine gets only the last, so it runs dry first."""
        if self.spec.engine.layout.dp == 1:
            return [requests] * len(self.ranks)
        return [requests[:-1], requests[-1:]]

    def generate(self, requests):
        def sample(rank, own):
            ended = rank.step(dict(enumerate(own)), TimeSlice(math.inf, Sampling(), self.version))
            return [ended[number] for number in sorted(ended)]

        return list(itertools.chain(*self.each(sample, self.dealt(requests))))

    def advance(self, numbered, seconds, recompute=False):
        """The episodes that end, by the number of their request."""
        piece = TimeSlice(seconds, Sampling(), self.version, MaxStaleness(1, True, recompute))
        ended = self.each(lambda rank, own: rank.step(dict(own), piece), self.dealt(numbered))
        return dict(itertools.chain(*(each.items() for each in ended)))

    @torch.no_grad()
    def assert_right(self, request, episode, keeps_cache=False):
        """Run each stretch of one version through its model, with or without the older cache."""
        tokens = torch.tensor([[*request.prompt, *episode.tokens]])
        versions, first = episode.weight_versions, len(request.prompt) - 1
        assert (np.diff(versions) >= 0).all()
        by_position = np.concatenate([np.full(first, versions[0]), versions])
        cache, logprobs, routes = DynamicCache(), [], []
        for version in np.unique(versions):
            own = np.flatnonzero(by_position == version)
            cache = cache if keeps_cache else DynamicCache()
            start = cache.get_seq_length()
            output = self.models[version](
                tokens[:, start : own[-1] + 1], past_key_values=cache, output_router_logits=True
            )
            logprobs.append(output.logits[0, own - start].log_softmax(-1))
            chosen = torch.stack(output.router_logits, dim=1)[own - start]
            routes.append(chosen.topk(episode.routes.shape[-1]).indices)
        expected = torch.cat(logprobs)[first:].gather(1, tokens[0, first + 1 :, None].long())[:, 0]
        np.testing.assert_allclose(episode.logprobs, expected, atol=1e-4)
        np.testing.assert_array_equal(np.sort(episode.routes), np.sort(torch.cat(routes)))

    def assert_a_rollout_is_right(self, requests):
        groups = self.generate(requests)
        for request, group in zip(requests, groups, strict=True):
            assert len(group) == len(request.samples)
            for episode in group:
                assert set(episode.weight_versions) == {self.version}
                self.assert_right(request, episode)
        return groups


@contextlib.contextmanager
def started(version, layout, folder, monkeypatch):
    overrides = [
        *VLLM,
        *vllm_cfg(**LAYOUTS[layout]),
        *cfg(expert_model_parallel_size=1),
        f"cluster.gpus_per_node={2 if LAYOUTS[layout] else 1}",
        "policy.hf_config_overrides.initializer_range=0.2",
        f"policy.max_total_sequence_length={LENGTH}",
        f"policy.generation.max_new_tokens={LENGTH}",
    ]
    monkeypatch.setenv(PYTHON_VARIABLE, interpreter(version, "cpu", folder))
    monkeypatch.setattr(
        backend, "engine_arguments", lambda *given: engine_arguments(*given) | AS_ON_A_GPU
    )
    replica = Replica(prepare(read_recipe("quickstart", overrides)).spec, folder)
    try:
        replica.each(lambda rank: rank.start(folder / "store"))
        assert version_that_ran(folder) == version
        yield replica
    finally:
        for rank in replica.ranks:
            rank.stop()
        replica.pool.shutdown()


def requests_of(max_tokens):
    """Prompts of more than a block, which their samples find in the prefix cache."""
    generator = np.random.default_rng(0)
    return [
        Request(generator.integers(2, 13, length, np.int32), (length,), range(2), tokens)
        for length, tokens in ((62, max_tokens), (5, max_tokens), (40, max_tokens // 2))
    ]


def rollouts_that_end_on_a_stop_token(replica):
    """The last stop comes with one more batch in flight, which must be read before a reset."""
    replica.stop_at(range(2, 12))
    for sleeps in (False, True):
        if sleeps:
            replica.each(VllmBackend.sleep)
        replica.update()
        groups = replica.assert_a_rollout_is_right(requests_of(50))
        assert not any(episode.truncated for group in groups for episode in group)
    assert (replica.folder / "overlapped").exists(), "no batch was ever in flight between steps"


def a_cache_that_sleep_has_destroyed(replica):
    replica.update()
    for _ in range(2):
        replica.assert_a_rollout_is_right(requests_of(4))
        replica.each(VllmBackend.sleep)


def weights_that_sleep_has_dropped(replica):
    replica.each(lambda rank: rank.sleep(until_update=True))
    with pytest.raises(RuntimeError, match="before it had the policy's weights"):
        replica.advance([], 0)
    replica.update()
    replica.assert_a_rollout_is_right(requests_of(4))


def an_engine_without_requests(replica):
    replica.update()
    replica.assert_a_rollout_is_right(requests_of(4)[:1])


def updates_in_flight(replica, recompute):
    replica.update()
    requests = requests_of(8)
    ended = replica.advance(list(enumerate(requests)), 0, recompute)
    while len(ended) < len(requests):
        for _ in range(2):  # each slice ends with its first batch in flight
            ended |= replica.advance([], 0, recompute)
        replica.update()
    for number, request in enumerate(requests):
        for episode in ended[number]:
            assert len(set(episode.weight_versions)) > 1
            assert len(episode.tokens) == request.max_tokens
            replica.assert_right(request, episode, keeps_cache=not recompute)


def aborted_requests(replica):
    replica.update()
    assert replica.advance(list(enumerate(requests_of(40))), 0) == {}
    replica.assert_a_rollout_is_right(requests_of(4))  # with the same ids as those that it ends
    assert replica.advance(list(enumerate(requests_of(40))), 0) == {}
    replica.update()
    replica.assert_a_rollout_is_right(requests_of(4))


@pytest.mark.rotating
@pytest.mark.parametrize(
    ("version", "layout"), [(NEW, "dp"), (OLD, "dp"), (NEW, "tp"), (OLD, "one")]
)
def test_a_replica_samples_rightly_through_all_that_a_run_does(
    version, layout, tmp_path, monkeypatch
):
    """The scenarios share one start of vLLM."""
    with started(version, layout, tmp_path, monkeypatch) as replica:
        rollouts_that_end_on_a_stop_token(replica)
        replica.stop_at([])
        a_cache_that_sleep_has_destroyed(replica)
        an_engine_without_requests(replica)
        weights_that_sleep_has_dropped(replica)
        updates_in_flight(replica, recompute=True)
        updates_in_flight(replica, recompute=False)
        aborted_requests(replica)
