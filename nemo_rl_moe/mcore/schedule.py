"""The schedules of the learning rate and the weight decay: Megatron's, or those of torch."""

from typing import Any

import torch
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from torch.optim import lr_scheduler

from nemo_rl_moe.config.schema.dtensor import SchedulerEntry
from nemo_rl_moe.spec.policy_spec import PolicySpec


class TorchRates:
    """The learning rates of a DTensor recipe's `scheduler`, from torch's own schedulers.

    They drive a stand-in optimizer. Most of them compute a rate from the one before, so a resumed
    run steps through all the earlier ticks.
    """

    def __init__(self, stated: SchedulerEntry | list[SchedulerEntry], lr: float) -> None:
        self.optimizer = torch.optim.SGD([torch.zeros(0, device="cpu")], lr=lr)
        if isinstance(stated, list):
            schedulers = [self._scheduler(entry) for entry in stated if "name" in entry]
            (milestones,) = (entry["milestones"] for entry in stated if "name" not in entry)
            self.scheduler = lr_scheduler.SequentialLR(self.optimizer, schedulers, milestones)
        else:
            self.scheduler = self._scheduler(stated)
        self.optimizer.step()  # or torch warns that the schedule moves first
        self.tick = 0

    def _scheduler(self, entry: SchedulerEntry) -> Any:
        kind = getattr(lr_scheduler, entry["name"].rpartition(".")[2])  # `check` allows only a few
        given = (entry.get("kwargs") or {}).items()
        return kind(self.optimizer, **{name: value for name, value in given if value is not None})

    def at(self, tick: int) -> float:
        """The rate at `tick`, which is never before the last one asked for."""
        while self.tick < tick:
            self.scheduler.step()
            self.tick += 1
        return float(self.optimizer.param_groups[0]["lr"])


def build_schedule(optimizer: Any, spec: PolicySpec) -> Any:
    """Build Megatron's scheduler. With a `policy.scheduler`, it takes its rates from that."""
    policy, fields = spec.settings["policy"], spec.fields
    stated = policy["megatron_cfg"]["scheduler"]
    lr, warmup = fields.optimizer.lr or 0.0, stated["lr_warmup_iters"]
    start_decay, end_decay = (
        fields.optimizer.weight_decay if value is None else value
        for value in (stated["start_weight_decay"], stated["end_weight_decay"])
    )
    for group in optimizer.param_groups:
        group["min_lr"] = fields.optimizer.min_lr or 0.0
    # Megatron asserts these bounds even where the value is unused; `check` refuses the cases in
    # which it is used.
    schedule = OptimizerParamScheduler(
        optimizer,
        init_lr=min(stated["lr_warmup_init"], lr),
        max_lr=lr,
        min_lr=min(fields.optimizer.min_lr or 0.0, lr),
        lr_warmup_steps=warmup,
        lr_decay_steps=max(stated["lr_decay_iters"] or spec.schedule.length, warmup + 1),
        lr_decay_style=stated["lr_decay_style"],
        start_wd=start_decay,
        end_wd=end_decay,
        wd_incr_steps=spec.schedule.length,
        wd_incr_style=stated["weight_decay_incr_style"],
    )
    if policy["scheduler"]:
        rates = TorchRates(policy["scheduler"], lr)
        schedule.get_lr = lambda _group: rates.at(schedule.num_steps)
        schedule.step(0)
    return schedule
