"""Functions that run inside a worker, on the MoE layer's exchanges."""

import contextlib
import dataclasses
import time
from unittest import mock

import torch
import torch.distributed as dist

from tests.support import probes


def exchange(worker, rows, splits, align):
    """Dispatch, scale each arrived row by its place, and combine."""
    from nemo_rl_moe.moe.exchange import combine, dispatch

    rank = dist.get_rank()
    own = (
        torch.tensor(rows[rank], dtype=torch.float32, device=worker.device)
        .view(-1, 1)
        .requires_grad_()
    )
    arrived, table = dispatch(
        own, torch.tensor(splits[rank], device=worker.device), dist.group.WORLD, align
    )
    returned, back = combine(arrived, table)
    (gradient,) = torch.autograd.grad(arrived, own, arrived.detach() + 100, retain_graph=True)
    (gradient_back,) = torch.autograd.grad(returned, arrived, own.detach())
    values = {
        "arrived": arrived,
        "returned": returned,
        "gradient": gradient,
        "gradient_back": gradient_back,
    }
    tables = {"table": table.counts_and_offsets.tolist(), "back": back.tolist()}
    return {name: tensor.flatten().tolist() for name, tensor in values.items()} | tables


def gather_and_sum(worker, side):
    from nemo_rl_moe.moe.collectives import AllGather, Channel

    rank = dist.get_rank()
    part = torch.tensor([[1.0, 2.0], [3.0, 4.0]][rank], device=worker.device, requires_grad=True)
    whole = AllGather(part, Channel(dist.group.WORLD, side)).result()
    whole.backward(whole.detach() * 10**rank)
    return whole.tolist(), part.grad.tolist()


def resting_expert_bytes(worker):
    """Sizes of the weights, the gradients and Adam's moments, by the memory really behind them."""
    weights = [param.tensor for param in worker.model.sharded_params if param.expert]
    moments = [worker.optimizer.master_of(weight) for weight in weights]
    kinds = (
        weights,
        [weight.main_grad for weight in weights],
        [m.state["exp_avg"] for m in moments if m],
    )
    return [
        sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in k}.values())
        for k in kinds
    ]


class _Watched:
    def __init__(self, work, done):
        self.work, self.done = work, done

    def wait(self):
        self.work.wait()
        # NCCL's `wait` holds the stream, and not the host.
        torch.cuda.current_stream().synchronize()
        self.done()


def events_around_the_all_to_all(worker, share):
    """Train, and return the order of the rows' all-to-alls and of the work that may hide them."""
    from nemo_rl_moe.moe import collectives, main_grad

    events, layer = [], worker.model.moe_layers[-1]
    experts = set(layer.experts.parameters())

    def exchange(*arguments, **options):
        events.append("start")
        return _Watched(
            dist.all_to_all_single(*arguments, **options), lambda: events.append("done")
        )

    def accumulate(buffer, add_gradient, plain=main_grad.MainGrad.accumulate):
        events.extend(["weight gradient"] * (buffer.parameter in experts))
        plain(buffer, add_gradient)

    def on_forward(_module, _inputs, output):
        events.append("shared")
        output.register_hook(lambda _: events.append("shared backward"))

    with (
        mock.patch.object(collectives, "dist", mock.Mock(all_to_all_single=exchange)),
        mock.patch.object(main_grad.MainGrad, "accumulate", accumulate),
        layer.shared_experts.register_forward_hook(on_forward),
    ):
        worker.train([share])
    return events


def watch_gathers(worker, late_rank=None):
    """Log, in order, our collectives with their channels, and each router and attention pass."""
    from nemo_rl_moe.moe import collectives

    worker.events, worker.times = [], []

    def log(*event):
        worker.events.append(event)
        worker.times.append(time.monotonic())

    def watched(name, collective):
        def call(result, source, group, async_op):
            if dist.get_rank() == late_rank and not any(
                event[0] == name for event in worker.events
            ):
                time.sleep(1.0)
            side = "PARALLEL_GROUP" not in group.group_desc  # as Megatron names its own
            log(
                name,
                "side" if side and async_op else "main" if not side and not async_op else "mixed",
            )
            work = collective(result, source, group=group, async_op=async_op)
            return work and _Watched(work, lambda: log(f"{name} done"))

        return call

    watching = mock.Mock(
        all_gather_into_tensor=watched("gather", dist.all_gather_into_tensor),
        reduce_scatter_tensor=watched("sum", dist.reduce_scatter_tensor),
    )
    worker.patches = contextlib.ExitStack()
    worker.patches.enter_context(mock.patch.object(collectives, "dist", watching))
    for number, layer in enumerate(worker.model.gpt.decoder.layers):
        for name, module in (("attention", layer.self_attention), ("router", layer.mlp.router)):

            def on_forward(_module, _inputs, output, name=name, number=number):
                log(name, number)
                if output[0].requires_grad:
                    output[0].register_hook(lambda _: log(f"{name} backward", number))

            module.register_forward_hook(on_forward)


def gather_events(worker):
    worker.patches.close()
    return worker.events, worker.times


def dispatch_without_values(worker):
    """On the meta device, where reading a value on the host raises."""
    layer = worker.model.moe_layers[0]
    chosen = torch.empty(6, 2, dtype=torch.long, device="meta")
    hidden, probs = (torch.empty(shape, device="meta") for shape in ((6, 1, 64), (6, 2)))
    dispatcher = layer.token_dispatcher
    rows, counts, _ = dispatcher.dispatch_postprocess(
        *dispatcher.token_dispatch(*dispatcher.dispatch_preprocess(hidden, chosen, probs))
    )
    return tuple(rows.shape), tuple(counts.shape), tuple(dispatcher.combine_postprocess(rows).shape)


def weight_gathers(worker, layers, requests, sampling):
    """The completions, and the gathers of experts' weights, where so many layers stay whole."""
    from nemo_rl_moe.moe import sharding

    spec = dataclasses.replace(worker.model.spec, gathered_layers=(layers,))
    with (
        mock.patch.object(worker.model, "spec", spec),
        mock.patch.object(sharding, "AllGather", wraps=sharding.AllGather) as gather,
    ):
        groups = probes.generate(worker, requests, sampling)
    assert not any(experts.held for experts in worker.model.sharded)
    return [each.tokens.tolist() for group in groups for each in group], gather.call_count
