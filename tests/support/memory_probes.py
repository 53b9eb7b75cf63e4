"""Functions that run inside a worker, and count the bytes that really lie behind its tensors."""

import torch


def _storages(tensors):
    return {
        t.untyped_storage().data_ptr(): t.untyped_storage().nbytes()
        for t in tensors
        if t is not None
    }


def _resting(worker):
    parameters = list(worker.model.gpt.parameters())
    return _storages(parameters), _storages(
        getattr(parameter, "main_grad", None) for parameter in parameters
    )


def resting_bytes(worker):
    """In float32 the optimizer's master weights are the weights themselves."""
    (weights, gradients), inner = _resting(worker), worker.optimizer._inner_optimizers()
    masters = [
        parameter for each in inner for group in each.param_groups for parameter in group["params"]
    ]
    moments = [value for each in inner for state in each.state.values() for value in state.values()]
    state = _storages([*masters, *moments, *(master.grad for master in masters if master.is_leaf)])
    optimizer = sum(size for at, size in state.items() if at not in weights and at not in gradients)
    return {
        "weights": sum(weights.values()),
        "gradients": sum(gradients.values()),
        "optimizer": optimizer,
    }


def saved_bytes(worker, microbatch, totals):
    """What autograd holds after a microbatch's forward pass and loss, on a stage of all layers."""
    import weakref

    from nemo_rl_moe.policy.packed_batch import PackedBatch

    class Held:
        def __init__(self, tensor):
            self.tensor = tensor.detach()
            alive.add(self)

    model, alive = worker.model, weakref.WeakSet()
    batch = PackedBatch(microbatch, model)
    with torch.autograd.graph.saved_tensors_hooks(Held, lambda held: held.tensor):
        hidden = model.forward(
            batch.tokens, batch.positions, batch.attention_backend, batch.routing(totals=totals)
        )
        loss = worker.trainer._loss(totals, {}, batch, hidden)
    weights, saved = _resting(worker)[0], _storages(held.tensor for held in alive)
    shapes = {held.tensor.untyped_storage().data_ptr(): tuple(held.tensor.shape) for held in alive}
    assert loss.requires_grad
    return sorted(
        ((size, shapes[at]) for at, size in saved.items() if at not in weights), reverse=True
    )
