"""Megatron's DDP, optimizer and learning-rate schedule around a network."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from torch import Tensor

from nemo_rl_moe.backend.network import Network
from nemo_rl_moe.batch import Shard
from nemo_rl_moe.plan.spec import PolicySpec


def _section(fields: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {name.removeprefix(prefix): value for name, value in fields.items() if name.startswith(prefix)}


class Optimization:
    def __init__(self, network: Network) -> None:
        self.network, config, fields = network, network.config, network.spec.fields
        sharded = fields["optimizer.use_distributed_optimizer"]
        ddp_config = DistributedDataParallelConfig(**_section(fields, "ddp."), use_distributed_optimizer=sharded)
        self.ddp = DistributedDataParallel(config, ddp_config, network.gpt)
        self.config = OptimizerConfig(
            **_section(fields, "optimizer."), bf16=config.bf16, params_dtype=config.params_dtype
        )
        self.optimizer = get_megatron_optimizer(self.config, [self.ddp], use_gloo_process_groups=False)
        self.schedule = _schedule(self.optimizer, network.spec)
        # Given no token count, Megatron only sums the gradients.
        config.finalize_model_grads_func = lambda model, _tokens, **more: finalize_model_grads(model, None, **more)
        config.no_sync_func = self.ddp.no_sync if ddp_config.overlap_grad_reduce else None

    @property
    def lr(self) -> float:
        return float(self.schedule.get_lr({}))

    def zero_grad(self) -> None:
        self.ddp.zero_grad_buffer()
        self.optimizer.zero_grad()

    def step(self) -> tuple[float, bool]:
        """The gradient's norm, and whether the step was skipped. The norm is global, so all ranks agree on that."""
        self.optimizer.prepare_grads()
        norm = float(self.optimizer.get_grad_norm())
        if math.isfinite(norm):
            self.optimizer.step()
        self.schedule.step(1)
        return norm, not math.isfinite(norm)

    def gradients(self) -> list[Shard]:
        """Between the backward pass and `step`. A sharded optimizer's ranks each hold only a range of the sum."""
        return list(self._shards(lambda parameter: self._owned(parameter, vars(parameter)["main_grad"])))

    def _owned(self, parameter: Tensor, values: Tensor) -> Tensor:
        if not self.config.use_distributed_optimizer:
            return values
        owned = torch.full_like(values, torch.nan)
        for part in self.optimizer.chained_optimizers:
            if parameter in getattr(part, "model_param_gbuf_map", ()):
                span = part._get_model_param_range_map(parameter)["param"]
                owned.view(-1)[span.start : span.end] = values.view(-1)[span.start : span.end]
        return owned

    def _shards(self, read: Callable[[Tensor], Tensor]) -> Iterator[Shard]:
        for holding in self.network.holdings:
            if holding.tensor.requires_grad:
                values = read(holding.tensor).detach().float().cpu()
                yield from (
                    Shard(piece.name, piece.source, values[piece.local].numpy().copy()) for piece in holding.pieces
                )


def _schedule(optimizer: Any, spec: PolicySpec) -> Any:
    stated, fields = spec.settings["policy"]["megatron_cfg"]["scheduler"], spec.fields
    lr, warmup = fields["optimizer.lr"], stated["lr_warmup_iters"]
    start_decay, end_decay = (
        fields["optimizer.weight_decay"] if value is None else value
        for value in (stated["start_weight_decay"], stated["end_weight_decay"])
    )
    for group in optimizer.param_groups:
        group["min_lr"] = fields["optimizer.min_lr"] or 0.0
    # Megatron asserts these bounds even where the value is unused; `check` refuses the cases in which it is used.
    return OptimizerParamScheduler(
        optimizer,
        init_lr=min(stated["lr_warmup_init"], lr),
        max_lr=lr,
        min_lr=min(fields["optimizer.min_lr"] or 0.0, lr),
        lr_warmup_steps=warmup,
        lr_decay_steps=max(stated["lr_decay_iters"] or spec.optimizer_steps, warmup + 1),
        lr_decay_style=stated["lr_decay_style"],
        start_wd=start_decay,
        end_wd=end_decay,
        wd_incr_steps=spec.optimizer_steps,
        wd_incr_style=stated["weight_decay_incr_style"],
    )
