"""Helpers for recipes that name NeMo RL's DTensor backend."""

DTENSOR = [
    "policy.megatron_cfg.enabled=false",
    "policy.dtensor_cfg.enabled=true",
    "policy.optimizer={name: torch.optim.AdamW, kwargs: {lr: 0.003}}",
]


def scheduler(name, **kwargs):
    return {"name": f"torch.optim.lr_scheduler.{name}", "kwargs": kwargs}


def weight_shards(worker):
    """A probe: the rank's trained weights, in the form in which it reports gradients."""
    return list(worker.optimizer._shards(lambda parameter: parameter))
