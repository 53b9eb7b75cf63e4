"""Megatron's DDP, optimizer and learning-rate schedule for one rank's model."""

import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer.clip_grads import clip_grad_by_total_norm_fp32
from megatron.core.process_groups_config import ProcessGroupCollection
from torch import Tensor

from nemo_rl_moe.mcore import compat, groups, mtp
from nemo_rl_moe.mcore.model import PolicyModel
from nemo_rl_moe.mcore.schedule import build_schedule
from nemo_rl_moe.spec.layout import Layout
from nemo_rl_moe.types import Shard

HOST = torch.device("cpu")


def _groups_for_sharded_experts(layout: Layout) -> Any:
    """Return process groups whose expert data-parallel size is 1, for sharded experts.

    A shard's gradient is already reduce-scattered, so DDP must not reduce it again, and the
    gradient norm must count every rank's shard.
    """
    collection = ProcessGroupCollection.use_mpu_process_groups()
    collection.expt_dp = collection.intra_expt_dp = groups.own(
        [range(rank, rank + 1) for rank in range(layout.ranks)]
    )
    compat.set_expert_norm_group(collection, torch.distributed.group.WORLD)
    return collection


@dataclass(frozen=True)
class MasterWeights:
    """This rank's float32 master weights of a parameter, from flat index `first`, with state."""

    first: int
    values: Tensor
    state: dict[str, Tensor]


class PolicyOptimizer:
    """One rank's optimizer, with its DDP wrapper and learning-rate schedule."""

    def __init__(self, model: PolicyModel) -> None:
        self.model, config, spec = model, model.config, model.spec
        self.config = OptimizerConfig(
            **spec.arguments("optimizer."), bf16=config.bf16, params_dtype=config.params_dtype
        )
        sharded = self.config.use_distributed_optimizer
        ddp_config = DistributedDataParallelConfig(
            **spec.arguments("ddp."), use_distributed_optimizer=sharded
        )
        process_groups = (
            _groups_for_sharded_experts(model.spec.layout)
            if config.moe_shard_expert_weights
            else None
        )
        embedding = mtp.shared_embedding(model.gpt, spec)
        if embedding is not None:
            # DDP gives it a bucket of its own, so that both stages shard it alike.
            vars(embedding)["shared_embedding"] = True
        self.ddp = DistributedDataParallel(
            config, ddp_config, model.gpt, pg_collection=process_groups
        )
        stated = spec.settings["policy"]["megatron_cfg"]["optimizer"]
        self.optimizer = get_megatron_optimizer(
            self.config,
            [self.ddp],
            # Megatron's own overrides are those that spare the norms and biases.
            config_overrides={} if stated["decay_norms_and_biases"] else None,
            use_gloo_process_groups=False,
            pg_collection=process_groups,
        )
        self.schedule = build_schedule(self.optimizer, model.spec)
        self.steps, self.updates = 0, 0  # optimizer steps, and those of them that were not skipped
        self.offloaded = set[Tensor]()
        dtypes = {"exp_avg": stated["exp_avg_dtype"], "exp_avg_sq": stated["exp_avg_sq_dtype"]}
        self.rounded_moments = [name for name, dtype in dtypes.items() if dtype == "torch.bfloat16"]
        for inner in self._inner_optimizers():
            if isinstance(inner, torch.optim.Adam):
                for group in inner.param_groups:
                    # On CUDA, torch's default takes a temporary as large as a whole moment.
                    group["fused"] = True
            if stated["optimizer_cpu_offload"]:
                self.offloaded |= _offload_moments(inner, stated["optimizer_offload_fraction"])

        def finalize(chunks: Any, _tokens: Any, **more: Any) -> None:
            finalize_model_grads(chunks, None, **more)  # without a token count, it only sums
            if embedding is not None:
                mtp.sum_embedding_gradients(embedding)

        config.finalize_model_grads_func = finalize
        self.mtp_grad_norm: float | None = None  # of the latest step, where it is clipped apart
        config.no_sync_func = self.ddp.no_sync if ddp_config.overlap_grad_reduce else None

    def _inner_optimizers(self) -> list[Any]:
        return [part.optimizer for part in self.optimizer.chained_optimizers if part.optimizer]

    def gradient_buffers(self) -> list[Tensor]:
        return [each.grad_data for each in (*self.ddp.buffers, *self.ddp.expert_parallel_buffers)]

    def state_tensors(self) -> list[Tensor]:
        """Return the master weights and their optimizer state."""
        tensors = []
        for inner in self._inner_optimizers():
            for master in (each for group in inner.param_groups for each in group["params"]):
                state = inner.state.get(master, {})
                tensors += [master, *(v for v in state.values() if isinstance(v, Tensor))]
        return tensors

    def moments_device(self, master: MasterWeights) -> torch.device:
        return HOST if master.values in self.offloaded else master.values.device

    @property
    def lr(self) -> float:
        return float(self.schedule.get_lr({}))

    def zero_grad(self) -> None:
        self.ddp.zero_grad_buffer()
        self.optimizer.zero_grad()

    def step(self) -> tuple[float, bool]:
        """Update the weights. Returns the gradient's norm, and whether the step was skipped.

        A step is skipped if the norm is not finite. The norm is global, so all ranks agree.
        """
        self.optimizer.prepare_grads()
        if self.model.spec.fields.mtp.detach_heads:
            norm, self.mtp_grad_norm = map(self._clip_alone, (False, True))
            norm = norm if math.isfinite(self.mtp_grad_norm) else self.mtp_grad_norm
        else:
            norm = self._clip()
        if math.isfinite(norm):
            # Megatron's own `step` would prepare the gradients and take their norm a second time.
            self.optimizer.step_with_ready_grads()
            self._round_moments()
            self.updates += 1
        # Otherwise the float32 copies of bfloat16 gradients would last through generation.
        self.optimizer.zero_grad()
        self.steps += 1
        if self.model.spec.schedule.tick == "optimizer_step":
            self.schedule.step(1)
        return norm, not math.isfinite(norm)

    def _clip(self) -> float:
        """Clip the gradients, and return the norm that they had."""
        norm = float(self.optimizer.get_grad_norm())
        clips = self.config.clip_grad and math.isfinite(norm)
        for part in self.optimizer.chained_optimizers if clips else ():
            own = part.get_parameters() if part.optimizer else ()
            if parameters := [each for each in own if each.grad is not None]:
                clip_grad_by_total_norm_fp32(parameters, self.config.clip_grad, norm)
        return norm

    def _clip_alone(self, of_mtp: bool) -> float:
        """Clip the multi-token-prediction layers' gradients, or all others, and hide the rest."""
        own = (self.master_of(param.tensor) for param in self.model.sharded_params if param.mtp)
        mtp_masters = {master.values for master in own if master}
        groups = (group for inner in self._inner_optimizers() for group in inner.param_groups)
        masters = (master for group in groups for master in group["params"])
        hidden = {each: each.grad for each in masters if (each in mtp_masters) != of_mtp}
        for master in hidden:
            master.grad = None
        # A float32 model's master weights are views, which warn when their gradient is None.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            norm = self._clip()
        for master, gradient in hidden.items():
            master.grad = gradient
        return norm

    def _round_moments(self) -> None:
        """Keep only the bits of a moment that Transformer Engine's Adam would store in bfloat16."""
        for inner in self._inner_optimizers() if self.rounded_moments else ():
            for state in inner.state.values():
                for moment in (state[name] for name in self.rounded_moments if name in state):
                    moment.copy_(moment.bfloat16())

    def end_rollout(self) -> None:
        if self.model.spec.schedule.tick == "rollout":
            self.schedule.step(1)

    def gradients(self) -> list[Shard]:
        """Return this rank's gradients. Call it between the backward pass and `step`.

        With the distributed optimizer, a rank holds only its own range of the reduced gradient, and
        the other elements are NaN.
        """
        return list(
            self._shards(lambda parameter: self._owned(parameter, vars(parameter)["main_grad"]))
        )

    def master_of(self, parameter: Tensor) -> MasterWeights | None:
        """Return this rank's master weights of a parameter, or None if it owns none of them."""
        for part in self.optimizer.chained_optimizers:
            if not self.config.use_distributed_optimizer:
                values = getattr(parameter, "main_param", parameter)
                if part.optimizer and any(values is own for own in part.get_parameters()):
                    return MasterWeights(0, values, part.optimizer.state[values])
            elif parameter in getattr(part, "model_param_gbuf_map", ()):
                group, order = part.model_param_group_index_map[parameter]
                values = part.optimizer.param_groups[group]["params"][order]
                first = part._get_model_param_range_map(parameter)["param"].start
                return MasterWeights(first, values, part.optimizer.state[values])
        return None

    def resume_at(self, rollouts: int, steps: int, updates: int) -> None:
        """Set the schedule and the step counts, after the state has been filled in."""
        self.schedule.step(rollouts if self.model.spec.schedule.tick == "rollout" else steps)
        self.steps, self.updates = steps, updates
        for inner in self._inner_optimizers():
            # torch's Adam counts steps by parameter. Apex's and Transformer Engine's, which
            # Megatron prefers, count by group.
            if isinstance(inner, torch.optim.Adam):
                for state in filter(None, inner.state.values()):
                    state["step"] = torch.tensor(float(updates), device=self.model.device)
            else:
                for group in inner.param_groups:
                    group["step"] = updates

    def close(self) -> None:
        """Free the model by breaking the reference cycle between DDP's hooks and autograd.

        Python cannot collect it, so it would keep the weights and every process group's threads
        alive.
        """
        for parameter in self.model.gpt.parameters():
            vars(parameter).clear()
            parameter.data = parameter.new_empty(0)
        for module in list(self.ddp.modules()):
            vars(module).clear()

    def _owned(self, parameter: Tensor, values: Tensor) -> Tensor:
        owned = torch.full_like(values, torch.nan)
        if master := self.master_of(parameter):
            span = slice(master.first, master.first + master.values.numel())
            owned.view(-1)[span] = values.view(-1)[span]
        return owned

    def _shards(self, read: Callable[[Tensor], Tensor]) -> Iterator[Shard]:
        for param in self.model.sharded_params:
            if param.tensor.requires_grad:
                values = read(param.tensor).detach().float().cpu()
                for shard_slice in param.slices:
                    own = values[shard_slice.local].numpy().copy()
                    yield Shard(shard_slice.name, shard_slice.source, own)


def _offload_moments(optimizer: Any, fraction: float) -> set[Tensor]:
    """Implement `optimizer_cpu_offload`: keep `fraction` of the moments on the host.

    The optimizer's step is replaced by one that moves them to the device one parameter at a time.
    Returns the parameters whose moments are offloaded.
    """
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    away, left = set(), fraction * sum(map(Tensor.numel, parameters))
    for parameter in parameters:
        if left > 0:
            away.add(parameter)
            left -= parameter.numel()

    def step(whole_step: Any = optimizer.step) -> None:
        groups = optimizer.param_groups
        for group in groups:
            alone = group
            for parameter in group["params"]:
                _move(optimizer.state[parameter], parameter.device)
                alone = {**group, "params": [parameter]}
                optimizer.param_groups = [alone]
                whole_step()
                _move(optimizer.state[parameter], HOST if parameter in away else parameter.device)
            group.update(alone, params=group["params"])  # Apex's Adam counts its steps in the group
        optimizer.param_groups = groups

    optimizer.step = step
    return away


def _move(state: dict[str, Tensor], device: torch.device) -> None:
    for name, value in state.items():
        if name != "step" and value is not None:
            state[name] = value.to(device)
