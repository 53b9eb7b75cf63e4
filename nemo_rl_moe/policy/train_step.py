"""One rank's training: old and reference log-probabilities, then each optimizer step."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_rl_moe.algorithms.loss import filtered_logprobs, load_loss, unfiltered_logprobs
from nemo_rl_moe.mcore.model import PolicyModel
from nemo_rl_moe.mcore.moe import LoadScaling
from nemo_rl_moe.mcore.optimizer import PolicyOptimizer
from nemo_rl_moe.mcore.router import RouterStats
from nemo_rl_moe.policy.logprobs import ModelOutputs
from nemo_rl_moe.policy.memory import MemoryMeter
from nemo_rl_moe.policy.mtp_loss import MtpLoss, stage_group
from nemo_rl_moe.policy.packed_batch import PackedBatch
from nemo_rl_moe.policy.passes import Passes
from nemo_rl_moe.policy.reference import Reference
from nemo_rl_moe.types import StepReport, StepShare, Totals, sampling_of

Update = Callable[[], tuple[float, bool]]  # as `PolicyOptimizer.step`


@dataclass(frozen=True)
class _PackedStep:
    """A StepShare as tensors."""

    trained: list[PackedBatch]
    observed: list[PackedBatch]
    totals: Totals

    @classmethod
    def of(cls, step: StepShare, model: PolicyModel) -> "_PackedStep":
        trained = PackedBatch.each_of(step.trained, model)
        return cls(trained, PackedBatch.each_of(step.observed, model), step.totals)


class TrainStep:
    """Computes a rank's losses and gradients, and takes its optimizer steps."""

    def __init__(self, model: PolicyModel, optimizer: PolicyOptimizer, memory: MemoryMeter) -> None:
        self.model = model
        self.optimizer = optimizer
        self.memory = memory
        self.spec = model.spec
        self.passes = Passes(model, optimizer.ddp)
        self.loss = load_loss(self.spec)
        settings = self.spec.settings
        self.sampling = sampling_of(settings["policy"]["generation"])
        self.replay = settings["policy"]["router_replay"]["enabled"]
        self.reference: Reference | None = None
        if self.spec.needs_reference:
            self.reference = Reference(model)
        self.scaling: LoadScaling | None = None
        self.mtp_scaling: LoadScaling | None = None
        if (experts := model.config.num_moe_experts) and model.config.moe_gradient_scale:
            self.scaling = LoadScaling((p for p in model.sharded_params if not p.mtp), experts)
            if model.mtp:
                params, stage = (p for p in model.sharded_params if p.mtp), stage_group()
                self.mtp_scaling = LoadScaling(params, experts, model.mtp.layer_of, stage)

    def train(
        self, steps: Sequence[StepShare], keep_gradients: bool, update: Update | None = None
    ) -> list[StepReport]:
        """Take one rollout's optimizer steps, once for each of the algorithm's passes.

        `update` takes the place of the optimizer's own step, for a caller that must act around it.
        """
        passes = self.spec.algorithm.passes
        with self.memory.phase("log-probabilities"):
            packed = [_PackedStep.of(step, self.model) for step in steps]
            # The current weights are the old policy, so only what runs after an update needs a
            # separate pass.
            later = packed if passes > 1 else packed[1:]
            trained = [batch for step in later for batch in step.trained]
            self._add_old_logprobs(trained + [batch for step in later for batch in step.observed])
            self._add_reference_logprobs([batch for step in packed for batch in step.trained])
        update, reports = update or self.optimizer.step, []
        for _ in range(passes):
            reports += [self._step(step, keep_gradients, update) for step in packed]
            self.optimizer.end_rollout()
        return reports

    def evaluate(self, share: StepShare) -> dict[str, float]:
        """Compute this rank's part of the loss and its metrics, without a backward pass."""
        step, sums = _PackedStep.of(share, self.model), dict[str, Any]()
        self._add_reference_logprobs(step.trained)
        self.passes.run(step.trained, functools.partial(self._loss, step.totals, sums))
        return {name: float(value) for name, value in sums.items()} if self.passes.reports else {}

    def _outputs(self, batch: PackedBatch, hidden: Tensor) -> ModelOutputs:
        return ModelOutputs(self.model, hidden, batch, self.sampling)

    def _loss(
        self, totals: Totals, sums: dict[str, Any], batch: PackedBatch, hidden: Tensor
    ) -> Tensor:
        """A microbatch's loss. Its metrics are added to `sums`."""
        loss, metrics = self.loss(self._outputs(batch, hidden), batch.loss_tokens, totals)
        if batch.ends_its_episodes:
            for name, value in metrics.items():
                sums[name] = sums.get(name, 0) + value
        return loss

    def _add_old_logprobs(self, batches: Sequence[PackedBatch]) -> None:
        def keep(batch: PackedBatch, hidden: Tensor) -> None:
            old = filtered_logprobs(self._outputs(batch, hidden))
            batch.loss_tokens = replace(batch.loss_tokens, old=old)

        for batch in batches:
            batch.loss_tokens = replace(batch.loss_tokens, after_update=True)
        if self.spec.algorithm.needs_old_logprobs:
            self.passes.run(batches, keep, replay=self.replay)

    def _add_reference_logprobs(self, batches: Sequence[PackedBatch]) -> None:
        def keep(batch: PackedBatch, hidden: Tensor) -> None:
            reference = unfiltered_logprobs(self._outputs(batch, hidden))
            batch.loss_tokens = replace(batch.loss_tokens, reference=reference)

        if self.reference and not self.spec.settings["loss_fn"]["use_kl_in_reward"]:
            with self.reference.in_place_of_policy():
                self.passes.run(batches, keep)

    def _step(self, step: _PackedStep, keep_gradients: bool, update: Update) -> StepReport:
        tally = RouterStats.empty(self.model.config, self.model.device)
        trains_mtp = self.model.mtp and self.spec.fields.mtp.num_layers
        mtp = MtpLoss(self.model, step.totals) if trains_mtp else None
        with self.memory.phase("training"):
            sums = self._forward_backward(step, tally, mtp)
        with self.memory.phase("update"):
            if self.scaling:
                self.scaling.apply(tally.load)
            if self.mtp_scaling and mtp:
                self.mtp_scaling.apply(mtp.tally.load)
            gradients = self.optimizer.gradients() if keep_gradients else []
            lr = self.optimizer.lr
            norm, skipped = update()
        if self.spec.settings["policy"]["megatron_cfg"]["empty_unused_memory_level"] >= 2:
            torch.cuda.empty_cache()

        if not self.passes.reports:
            sums.clear()
        sums |= mtp.metrics() if mtp else {}
        if self.optimizer.mtp_grad_norm is not None and dist.get_rank() == 0:
            sums["mtp/grad_norm"] = self.optimizer.mtp_grad_norm
        sums["routes_compared"], sums["routes_differing"], auxiliary = tally.sums
        if self.model.indexers:
            sums["choices_compared"], sums["choices_differing"] = tally.choices
        if self.spec.balancing or self.spec.fields.moe_z_loss_coeff:
            sums["aux_loss"] = auxiliary + (mtp.tally.sums[2] if mtp else 0)
        return StepReport(
            expert_load=tally.load.cpu().numpy() if self.model.routers else None,
            sums={name: float(value) for name, value in sums.items()},
            grad_norm=norm,
            lr=lr,
            skipped=skipped,
            gradients=gradients,
            peak_bytes=self.memory.take_peaks(),
        )

    def _forward_backward(
        self, step: _PackedStep, tally: RouterStats, mtp: MtpLoss | None
    ) -> dict[str, Any]:
        """Accumulate the step's gradients. Returns the sums of the loss's metrics."""
        sums: dict[str, Any] = {}
        loss_of = functools.partial(self._loss, step.totals, sums)

        def whole_loss(batch: PackedBatch, hidden: Tensor) -> Tensor:
            loss = loss_of(batch, hidden)
            return loss + mtp(batch, hidden) if mtp else loss

        load = self._step_load(step.trained, mtp) if self.spec.balancing == "step" else None
        self.optimizer.zero_grad()
        if self.loss.couples_tokens:
            # The gradient of an episode's first part depends on the outputs of its later ones.
            later = [batch for batch in step.trained if batch.microbatch.is_later_part]
            self.passes.run(
                later, functools.partial(self._loss, step.totals, {}), replay=self.replay
            )
        self.passes.run(step.observed, loss_of, replay=self.replay, tally=tally)
        self.passes.run(
            step.trained,
            whole_loss,
            backward=True,
            replay=self.replay,
            tally=tally,
            totals=step.totals,
            step_load=load,
            by_sequence=self.spec.balancing == "sequence",
        )
        return sums

    def _step_load(self, batches: list[PackedBatch], mtp: MtpLoss | None) -> Tensor:
        """Count the whole step's load on each expert, which its auxiliary loss needs first."""
        tally = RouterStats.empty(self.model.config, self.model.device)
        with mtp.counting_load() if mtp else contextlib.nullcontext(lambda *_: None) as finish:
            self.passes.run(batches, finish, replay=self.replay, tally=tally)
        for router in self.model.all_routers:
            if router.enable_expert_bias:
                router.local_tokens_per_expert.zero_()  # the training pass counts them again
        dist.all_reduce(tally.load)
        return tally.load
