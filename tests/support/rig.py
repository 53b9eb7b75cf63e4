"""Short ways to build and run small policies."""

import json
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from nemo_rl_moe.checks.check import check
from nemo_rl_moe.cluster.engine_group import EngineGroup
from nemo_rl_moe.cluster.workers import WorkerGroup
from nemo_rl_moe.config.loading import read_recipe
from nemo_rl_moe.rehearse.compare import assemble, trace
from nemo_rl_moe.rollout.engine import SyncEngine
from nemo_rl_moe.spec.layout import Layout
from nemo_rl_moe.spec.resolved import ResolvedConfig
from nemo_rl_moe.trainer.packing import share_step
from nemo_rl_moe.trainer.policy import Policy as DriverPolicy
from nemo_rl_moe.trainer.prepare import prepare
from nemo_rl_moe.types import Episode, Request, Sampling, TrainGroup
from tests.support import probes

CFG = "policy.megatron_cfg"
ONE = Layout(1)

# Three steps with odd lengths, several microbatches, a trained router and the KL term.
SMALL = [
    "grpo.max_num_steps=3",
    "grpo.num_prompts_per_step=3",
    "grpo.num_generations_per_prompt=5",
    "grpo.val_period=0",
    "grpo.val_at_end=false",
    "loss_fn.reference_policy_kl_penalty=0.05",
    "policy.hf_config_overrides.initializer_range=0.1",
    "policy.max_total_sequence_length=24",
    "policy.sequence_packing.train_mb_tokens=25",
    "policy.generation.max_new_tokens=7",
    f"{CFG}.freeze_moe_router=false",
]


def cfg(**values):
    """Overrides under megatron_cfg; `__` stands for a dot."""
    return [
        f"{CFG}.{name.replace('__', '.')}={json.dumps(value)}" for name, value in values.items()
    ]


def laid_out(layout):
    return [*layout.overrides(), *cfg(sequence_parallel=layout.tp > 1)]


def apart(ranks, layout=ONE):
    """Overrides that give the engine so many ranks of its own, beside a policy in `layout`."""
    return [
        f"cluster.gpus_per_node={layout.ranks + ranks}",
        "policy.generation.colocated.enabled=false",
        f"policy.generation.colocated.resources.gpus_per_node={ranks}",
    ]


def findings(name, *overrides, level=None):
    found = check(ResolvedConfig.of(read_recipe(name, overrides)))
    return [finding for finding in found if (finding.level == level if level else finding.blocks)]


def train_group(prompt, completions, advantages=None, truncated=False):
    made = [
        Episode.sampled(np.array(c, np.int32), np.zeros(len(c), np.float32), truncated)
        for c in completions
    ]
    return TrainGroup(np.array(prompt, np.int32), made, advantages or [1.0] * len(made))


def shared_engine(workers):
    """The driver's side of the built-in engine, on the weights of these workers."""
    return SyncEngine(EngineGroup(None, workers, None), verify=lambda _: None, allow_restart=None)


@dataclass
class Policy:
    ranks: object
    spec: object

    def each(self, function, *arguments):
        return self.ranks.call(function, [arguments] * self.spec.layout.ranks)

    def generate(self, prompts, count=1, sampling=None, stream=0):
        requests = [
            Request(np.array(prompt, np.int32), (stream, index), range(count))
            for index, prompt in enumerate(prompts)
        ]
        return shared_engine(self.workers).generate(requests, sampling or Sampling())

    def rollout(self, prompts, count, sampling=None):
        """Generated groups with fixed advantages of both signs."""
        advantages = np.linspace(-1, 1.5, count).tolist()
        groups = self.generate(prompts, count, sampling)
        return [
            TrainGroup(np.array(p, np.int32), group, advantages)
            for p, group in zip(prompts, groups, strict=True)
        ]

    @property
    def workers(self):
        return WorkerGroup(self.ranks, self.spec)

    def train(self, groups):
        """The metrics, and the first optimizer step's whole gradients by name."""
        trained = DriverPolicy(self.workers, keep_gradients=True).train(groups)
        return trained.metrics, assemble(trained.gradients[0])

    def logprobs(self, group):
        """The trainer's log-probability of each episode's tokens, if they fit one microbatch."""
        assert self.spec.layout.dp == 1
        (microbatch,) = share_step([group], self.spec)[0].trained
        return self.each(probes.logprobs, microbatch)[-1]


class Rig:
    def __init__(self, cluster, device, ranks, references_in_process=False):
        self.cluster, self.device, self.ranks, self.references = cluster, device, ranks, {}
        self.references_in_process = references_in_process

    def recipe(self, *overrides, layout=ONE):
        if layout.ranks > self.ranks:
            pytest.skip(f"needs {layout.ranks} ranks, and there are {self.ranks}")
        return read_recipe(
            "quickstart", [*SMALL, f"cluster.device={self.device}", *laid_out(layout), *overrides]
        )

    def trace(self, *overrides, layout=ONE):
        return trace(self.recipe(*overrides, layout=layout), self.cluster)

    def reference(self, *overrides):
        """One rank's run, made once for all the tests that compare with it."""
        if overrides not in self.references:
            if self.references_in_process:
                # Another test may have imported Megatron before a run could switch off compiling.
                with torch.compiler.set_stance("force_eager"):
                    run = trace(self.recipe(*overrides, "cluster.in_process=true"))
            else:
                run = self.trace(*overrides)
            self.references[overrides] = run
        return self.references[overrides]

    def policy(self, *overrides, layout=ONE):
        spec = prepare(self.recipe(*overrides, layout=layout)).spec
        return Policy(self.cluster.start(spec), spec)
