"""One rank's training: old and reference log-probabilities, then each optimizer step."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from nemo_rl_moe.algorithms.loss import policy_loss
from nemo_rl_moe.mcore.moe import LoadScaling
from nemo_rl_moe.mcore.network import Network
from nemo_rl_moe.mcore.optimizer import Optimization
from nemo_rl_moe.mcore.router import Tally
from nemo_rl_moe.policy.logprobs import token_logprobs
from nemo_rl_moe.policy.memory import MemoryMeter
from nemo_rl_moe.policy.packed_batch import PackedBatch
from nemo_rl_moe.policy.reference import Reference
from nemo_rl_moe.types import StepReport, StepShare, Totals, sampling_of

# Runs on the last stage, with a microbatch and its hidden states. What it returns is differentiated, if anything is.
Finish = Callable[[PackedBatch, Tensor], Tensor | None]
Update = Callable[[], tuple[float, bool]]  # as `Optimization.step`


class Trainer:
    def __init__(self, network: Network, optimization: Optimization, memory: MemoryMeter) -> None:
        self.memory = memory
        self.network, self.optimization, self.spec = network, optimization, network.spec
        settings = self.spec.settings
        self.sampling = sampling_of(settings["policy"]["generation"])
        self.replay = settings["policy"]["router_replay"]["enabled"]
        self.reference = (
            Reference(network) if settings["loss_fn"]["reference_policy_kl_penalty"] else None
        )
        experts = network.config.num_moe_experts
        self.scaling = (
            LoadScaling(network.sharded_params, experts)
            if experts and network.config.moe_gradient_scale
            else None
        )

    def train(
        self, steps: Sequence[StepShare], keep_gradients: bool, update: Update | None = None
    ) -> list[StepReport]:
        """`update` takes the place of the optimizer's step, for a caller that must act around it."""
        update = update or self.optimization.step
        with self.memory.phase("log-probabilities"):
            trained = [
                [PackedBatch(microbatch, self.network) for microbatch in step.trained]
                for step in steps
            ]
            observed = [
                [PackedBatch(microbatch, self.network) for microbatch in step.observed]
                for step in steps
            ]
            # The first optimizer step runs on the rollout's weights, so it is its own old policy.
            later = [batch for batches in (*trained[1:], *observed[1:]) for batch in batches]
            self._run(later, self._store("old", 0), replay=self.replay)
            if self.reference:
                with self.reference.in_place_of_policy():
                    self._run(
                        [batch for batches in trained for batch in batches],
                        self._store("reference", 1),
                    )
        parts = zip(trained, observed, steps, strict=True)
        reports = [
            self._step(first, second, step.totals, keep_gradients, update)
            for first, second, step in parts
        ]
        self.optimization.end_rollout()
        return reports

    def _store(self, field: str, which: int) -> Finish:
        def finish(batch: PackedBatch, hidden: Tensor) -> None:
            logprobs: Any = {
                field: token_logprobs(self.network, hidden, batch, self.sampling)[which]
            }
            batch.loss_tokens = replace(batch.loss_tokens, **logprobs)

        return finish

    def _step(
        self,
        trained: list[PackedBatch],
        observed: list[PackedBatch],
        totals: Totals,
        keep: bool,
        update: Update,
    ) -> StepReport:
        sums: dict[str, Any] = {}

        def finish(batch: PackedBatch, hidden: Tensor) -> Tensor:
            logp, uncut = token_logprobs(self.network, hidden, batch, self.sampling)
            loss, metrics = policy_loss(
                logp, uncut, batch.loss_tokens, self.spec.settings["loss_fn"], totals
            )
            sums.update({name: sums.get(name, 0) + value for name, value in metrics.items()})
            return loss

        tally, by_sequence = (
            Tally.empty(self.network.config, self.network.device),
            self.spec.balancing == "sequence",
        )
        with self.memory.phase("training"):
            load = self._step_load(trained) if self.spec.balancing == "step" else None
            self.optimization.zero_grad()
            routing: dict[str, Any] = {"replay": self.replay, "tally": tally}
            self._run(observed, finish, **routing)
            self._run(
                trained,
                finish,
                True,
                **routing,
                totals=totals,
                step_load=load,
                by_sequence=by_sequence,
            )
        with self.memory.phase("update"):
            if self.scaling:
                self.scaling.apply(tally.load)
            gradients, lr = self.optimization.gradients() if keep else [], self.optimization.lr
            norm, skipped = update()
        if self.spec.settings["policy"]["megatron_cfg"]["empty_unused_memory_level"] >= 2:
            torch.cuda.empty_cache()
        if self.network.tp_rank or parallel_state.get_context_parallel_rank():
            sums.clear()  # they repeat the first rank's
        sums["routes_compared"], sums["routes_differing"], auxiliary = tally.sums
        if self.spec.balancing or self.spec.fields.moe_z_loss_coeff:
            sums["aux_loss"] = auxiliary
        expert_load = tally.load.cpu().numpy() if self.network.routers else None
        values = {name: float(value) for name, value in sums.items()}
        return StepReport(
            values, expert_load, norm, lr, skipped, gradients, self.memory.take_peaks()
        )

    def _step_load(self, batches: list[PackedBatch]) -> Tensor:
        """The whole step's load on each expert, which its auxiliary loss needs before the first backward pass."""
        tally = Tally.empty(self.network.config, self.network.device)
        self._run(batches, lambda *_: None, replay=self.replay, tally=tally)
        for router in self.network.routers:
            if router.enable_expert_bias:
                router.local_tokens_per_expert.zero_()  # the training pass counts them again
        dist.all_reduce(tally.load)
        return tally.load

    def _run(
        self, batches: Sequence[PackedBatch], finish: Finish, backward: bool = False, **routing: Any
    ) -> None:
        """Megatron's pipeline schedule over `batches`."""

        def forward_step(
            remaining: Iterator[PackedBatch], _model: Any
        ) -> tuple[Tensor, Callable[[Tensor], Any]]:
            batch = next(remaining)

            def loss_func(hidden: Tensor) -> tuple[Tensor, Tensor, None]:
                loss = finish(batch, hidden)
                return (
                    hidden if loss is None else loss,
                    torch.zeros((), dtype=torch.int, device=hidden.device),
                    None,
                )

            return self.network.forward(
                batch.tokens, batch.positions, batch.attend, batch.routing(**routing)
            ), loss_func

        if batches:
            with torch.set_grad_enabled(backward):
                get_forward_backward_func()(
                    forward_step_func=forward_step,
                    data_iterator=iter(batches),
                    model=[self.optimization.ddp],
                    num_microbatches=len(batches),
                    seq_length=1,  # unused: stages tell each other their lengths
                    micro_batch_size=1,
                    forward_only=not backward,
                )
