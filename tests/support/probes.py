"""Functions that run in a worker, to look at it or to plant a fault that ends with it."""

import contextlib
import dataclasses
import gc
import os
import resource
import signal
import time
from unittest import mock

import numpy as np
import psutil
import torch


def logprobs(worker, microbatch):
    from nemo_rl_moe.policy.packed_batch import PackedBatch

    batch = PackedBatch(microbatch, worker.model)
    worker.trainer._add_old_logprobs([batch])
    return None if batch.loss_tokens.old is None else batch.loss_tokens.old.cpu().numpy()


def add_mistral(_worker=None):
    """Make `new_family/mistral.py` a module of the families' package, in this process."""
    from nemo_rl_moe.models import families

    families.__path__.append(os.path.join(os.path.dirname(__file__), "new_family"))
    families.families.cache_clear()


def remove_mistral(_worker=None):
    from nemo_rl_moe.models import families

    del families.__path__[1:]
    families.families.cache_clear()


def built_values(worker):
    from nemo_rl_moe.mcore.readback import built_values

    return list(built_values(worker.optimizer))


def verify_after_changing(worker, field, value):
    from nemo_rl_moe.mcore.readback import verify

    setattr(worker.model.gpt.config, field, value)
    try:
        verify(worker.optimizer)
    except RuntimeError as error:
        return str(error)


def structure(worker):
    from megatron.core.models.gpt import GPTModel

    gpt, optimizer = worker.model.gpt, worker.optimizer.optimizer.chained_optimizers[0]
    group = next(group for group in optimizer.param_groups if group["wd_mult"])
    return {
        "is_gpt": isinstance(gpt, GPTModel),
        "ddp": type(worker.optimizer.ddp).__name__,
        "optimizer": type(optimizer).__name__,
        "inner": type(optimizer.optimizer).__name__,
        "group": {name: value for name, value in group.items() if name != "params"},
        "layers": worker.model.layers,
        "env": os.environ.get("NRM_PROBE"),
        "reference_elements": worker.trainer.reference
        and sum(t.numel() for t in worker.trainer.reference.kept),
    }


def weights(worker):
    return {
        shard_slice.name: param.tensor.detach()[shard_slice.local].float().cpu().numpy()
        for param in worker.model.sharded_params
        for shard_slice in param.slices
    }


def fix_logits(worker, logits):
    """The output layer gives `logits` at every position, and still passes a gradient."""
    model = worker.model
    fixed = worker.fixed_logits = torch.tensor(logits, device=worker.device, requires_grad=True)
    model.gpt.output_layer.register_forward_hook(
        lambda _m, _i, out: (out[0] - out[0].detach() + fixed, None)
    )


def gradient_of_fixed_logits(worker):
    return worker.fixed_logits.grad.cpu().numpy()


@torch.no_grad()
def error_of_the_head(worker):
    """The largest error of a tied head's logits, in training and generation, against float64."""
    model = worker.model
    weight = model.gpt.shared_embedding_or_output_weight()
    hidden = torch.linspace(-9, 9, 3 * weight.shape[1]).view(3, -1).to(weight)
    exact = hidden.cpu().double() @ weight.cpu().double().T
    with model.generating():
        generating = model.logits(hidden, 1.0)
    return [
        float((x.cpu() - exact)[:, :3].abs().max()) for x in (model.logits(hidden, 1.0), generating)
    ]


def prefer_experts(worker, experts):
    for router in worker.model.routers:
        bonus = torch.zeros(router.num_experts, device=worker.device)
        bonus[experts] = 50.0
        router.gating = lambda hidden, gating=router.gating, bonus=bonus: gating(hidden) + bonus


def tie_routers(worker, scale):
    for router in worker.model.routers:
        router.weight.data.mul_(scale)


def noise_in_rollout(worker, deviation):
    """Noise that depends on the token alone, so that it is the same in every layout."""
    for router in worker.model.routers:

        def gating(hidden, plain=router.gating, router=router):
            logits = plain(hidden)
            if router.slot.current.chosen is None:
                return logits
            return logits + deviation * hidden[..., : router.num_experts].detach().to(logits.dtype)

        router.gating = gating


def watch_routing(worker):
    """Collect the experts that each forward pass really dispatches to."""
    worker.routed = []

    def note(router, _inputs, outputs):
        used = outputs[1].cpu().numpy()
        if router.is_compact:
            used = np.eye(router.config.num_moe_experts, dtype=bool)[used].any(axis=1)
        worker.routed.append((router.layer_number - 1, used))

    for router in worker.model.routers:
        router.register_forward_hook(note)


def routed(worker):
    return worker.routed


def watch_saved_tensors(worker):
    """Record what autograd keeps during training's forward passes."""
    worker.saved = []

    def keep(tensor):
        is_weight = isinstance(tensor, torch.nn.Parameter) or isinstance(
            tensor._base, torch.nn.Parameter
        )
        if (
            not is_weight and torch._C._current_graph_task_id() == -1
        ):  # not a recomputation in the backward pass
            worker.saved.append(tuple(tensor.shape))
        return tensor

    def watched(*arguments, run=worker.trainer.passes.run, **more):
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            run(*arguments, **more)

    worker.trainer.passes.run = watched


def saved_shapes(worker):
    return worker.saved


def norm_of_planted_expert_gradients(worker, norms):
    from nemo_rl_moe.mcore.shards import projections

    worker.optimizer.zero_grad()
    weight = next(p.module.weight for p in projections(worker.model.gpt) if p.expert)
    weight.main_grad.view(-1)[0] = norms[torch.distributed.get_rank()]
    return worker.optimizer.step()[0], float(weight.main_grad.view(-1)[0])


def scale_expert_gradients(worker, factor):
    def scaled(*arguments, plain=worker.trainer._forward_backward):
        sums = plain(*arguments)
        for param in worker.model.sharded_params:
            if param.expert and param.tensor.requires_grad:
                param.tensor.main_grad.mul_(factor)
        return sums

    worker.trainer._forward_backward = scaled


def poison_gradient(worker, rank):
    if torch.distributed.get_rank() == rank:
        worker.model.gpt.decoder.final_layernorm.weight.register_hook(
            lambda gradient: gradient * torch.nan
        )


def fail(worker, rank, how):
    """`rank` fails while the others wait for it in a collective."""
    if torch.distributed.get_rank() == rank:
        if how == "raise":
            raise ValueError("the planted fault")
        os.kill(os.getpid(), getattr(signal, how))
    torch.distributed.barrier()


def whole_weights(worker):
    """On one rank, where the pieces of a name add up to the whole tensor."""
    from nemo_rl_moe.rehearse.compare import assemble
    from nemo_rl_moe.types import Shard

    return assemble(
        [
            Shard(
                shard_slice.name,
                shard_slice.source,
                param.tensor.detach()[shard_slice.local].float().cpu().numpy(),
            )
            for param in worker.model.sharded_params
            for shard_slice in param.slices
        ]
    )


def megatrons_objection(worker, spec):
    """What Megatron raises on each stage's first rank, with none of our rules in the way."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    from nemo_rl_moe.mcore import groups
    from nemo_rl_moe.mcore.build import build_gpt
    from nemo_rl_moe.mcore.config import transformer_config

    layout, fields = spec.layout, spec.fields
    # Megatron's own experts, so that the verdict on their width is Megatron's too.
    fields = spec.fields.changed({"moe_grouped_gemm": False})
    spec = dataclasses.replace(spec, fields=fields, written=spec.written | {"moe_grouped_gemm"})

    try:
        for stage in range(layout.pp):
            groups.leave()
            rank = stage * (layout.ranks // layout.pp)
            torch.distributed.init_process_group(
                "fake", store=FakeStore(), rank=rank, world_size=layout.ranks
            )
            groups.arrange(layout, seed=0)
            gpt = build_gpt(transformer_config(spec, worker.device), spec.model, 8)
            assert gpt.decoder.layers, "a stage has no layers"
            for layer in gpt.decoder.layers:
                if layer.is_moe_layer:
                    layer.mlp.route = _stop  # its checks come before any exchange of tokens
                    with contextlib.suppress(_Stop):
                        layer.mlp(torch.zeros(2, 1, fields.hidden_size))
    except (AssertionError, ValueError, RuntimeError) as error:
        return f"{type(error).__name__}: {error}"


class _Stop(Exception):
    pass


def _stop(*_, **__):
    raise _Stop


def pid(_worker):
    return os.getpid()


def limit_file_size(_worker, size):
    """Writes past `size` then fail as on a full disk."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


def stay_busy(_worker, rank):
    if torch.distributed.get_rank() == rank:
        time.sleep(1e6)


def leftovers(_worker):
    """Of earlier Workers in this process."""
    from nemo_rl_moe.mcore.build import HeadlessGPT

    return sum(
        type(each) is HeadlessGPT for each in gc.get_objects()
    ) - 1, psutil.Process().num_threads()


def hold_generation_until(worker, path):
    """Before the sixth decoding pass, by when some completions have ended and others have not."""
    passes = []

    def hold(*_):
        passes.append(deadline := time.monotonic() + 60)
        while len(passes) == 7 and not path.exists():
            assert time.monotonic() < deadline, "no reward was called during generation"
            time.sleep(0.02)

    worker.model.gpt.register_forward_pre_hook(hold)


def watch_preemptions(worker):
    from unittest import mock

    from nemo_rl_moe.engines.builtin.scheduler import Scheduler

    worker.patch = mock.patch.object(
        Scheduler, "_preempt", autospec=True, side_effect=Scheduler._preempt
    )
    worker.preempt = worker.patch.start()


def preemptions(worker):
    worker.patch.stop()
    return worker.preempt.call_count


def built_moe_fields(worker):
    """Whether the rank's config is of Megatron's class, and its MoE fields."""
    from megatron.core.transformer import TransformerConfig

    config = worker.model.config
    fields = {name: value for name, value in vars(config).items() if name.startswith("moe_")}
    return isinstance(config, TransformerConfig), fields


def field_under_another_default(worker, name, default):
    """As if a new Megatron had changed that default."""
    from nemo_rl_moe.mcore import config

    changed = dataclasses.make_dataclass(
        "Changed", [(name, object, default)], bases=(config.PolicyTransformerConfig,)
    )
    with mock.patch.object(config, "PolicyTransformerConfig", changed):
        return getattr(config.transformer_config(worker.model.spec, worker.device), name)


def break_the_update(worker, fault):
    optimizer = worker.optimizer
    if fault == "rate":
        optimizer.schedule.max_lr *= 1.01
        for group in optimizer.optimizer.param_groups:
            group["lr"] *= 1.01
    elif fault == "norm":
        whole = optimizer.optimizer.get_grad_norm
        optimizer.optimizer.get_grad_norm = lambda: whole() * 0.99
    else:  # the other ranks' parts of the new weights never arrive
        optimizer.ddp.start_param_sync = lambda *_, **__: None
        for part in optimizer.ddp.bucket_groups:
            part.start_param_sync = lambda *_, **__: None


def count_embedded_tokens(worker):
    worker.embedded = embedded = []
    embedding = worker.model.gpt.embedding
    embedding.register_forward_hook(lambda _, __, hidden: embedded.append(len(hidden)))


def embedded_tokens(worker):
    return sum(worker.embedded)


def holds_a_cache(worker):
    return worker.engine.running is not None


def cache_sizes(worker, prompt):
    """The bytes of a token and of a slot, in the caches of a finished generation."""
    from nemo_rl_moe.engines.builtin.backend import demands_of
    from nemo_rl_moe.engines.builtin.engine import BuiltInEngine
    from nemo_rl_moe.types import Request, Sampling

    request = Request(np.array(prompt, np.int32), (0,), range(2))
    generation = BuiltInEngine(worker.model, demands_of(worker.spec, [request]), Sampling())
    generation.add({0: request})
    generation.run()
    pages, states = generation.cache.pages, generation.cache.states
    kept = sum(store[0].nbytes for store in pages.kept.stores.values()) / pages.kept.block_size
    return (
        kept + sum(store[:, 0, 0].nbytes for layer in pages.layers.values() for store in layer),
        sum(store[0].nbytes for layer in states.layers.values() for store in layer),
    )


def generate(worker, requests, sampling):
    """Each request's episodes on a replica's leader, and an empty list on its other ranks."""
    from nemo_rl_moe.types import TimeSlice

    ended = worker.generate(dict(enumerate(requests)), TimeSlice(float("inf"), sampling, 0))
    return [ended[number] for number in sorted(ended)]


def generate_counting_passes(worker, requests, sampling):
    passes = []
    hook = worker.model.gpt.register_forward_hook(lambda *_: passes.append(1))
    groups = generate(worker, requests, sampling)
    hook.remove()
    return groups, len(passes)
