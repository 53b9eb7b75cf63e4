"""Flip every honoured backend key in turn, and find its effect against the recipe without it."""

import contextlib
import functools
import re
from collections import Counter
from dataclasses import dataclass
from unittest import mock

import numpy as np
import pytest
import torch

from nemo_rl_moe.config.keys import all_keys
from nemo_rl_moe.config.schema.marks import Backend
from nemo_rl_moe.spec.effective import OVERRIDABLE
from nemo_rl_moe.spec.layout import Layout
from tests.support import probes
from tests.support.rig import CFG, ONE, cfg, train_group

DDP = "distributed_data_parallel_config"
TWO = Layout(2).overrides()
DENSE, DEEPSEEK = ["policy.model_name=random:qwen3"], ["policy.model_name=random:deepseek_v3"]
TWO_STAGES = ["policy.hf_config_overrides.num_hidden_layers=4", *Layout(2, pp=2).overrides()]
EP2 = Layout(2, ep=2).overrides()
SHARDED = [*TWO, *cfg(moe_shard_expert_weights=True)]
SGD = cfg(optimizer__optimizer="sgd", optimizer__use_distributed_optimizer=False)
DECAY = cfg(scheduler__lr_decay_style="linear", scheduler__lr_decay_iters=1)
FULL = cfg(activation_checkpointing=True)

# key: a value that the quickstart does not have, the field of `Observed` that it must change,
# and what else it needs
FLIPS = {
    "tensor_model_parallel_size": (2, "shapes", [*DENSE, *TWO]),
    "sequence_parallel": (True, "collectives", [*DENSE, *Layout(2, tp=2).overrides()]),
    "pipeline_model_parallel_size": (2, "shapes", TWO),
    "context_parallel_size": (2, "collectives", TWO),
    "expert_model_parallel_size": (2, "shapes", TWO),
    "expert_tensor_parallel_size": (2, "shapes", TWO),
    "num_layers_in_first_pipeline_stage": (3, "shapes", TWO_STAGES),
    "num_layers_in_last_pipeline_stage": (3, "shapes", TWO_STAGES),
    "moe_grouped_gemm": (False, "modules", []),
    "moe_token_dispatcher_type": ("allgather", "collectives", EP2),
    "moe_expert_precision": ("mxfp8", "gradient", []),
    "moe_gradient_scale": (True, "gradient", []),
    "moe_shard_expert_weights": (True, "shapes", TWO),
    "moe_offload_all_gathers": (True, "collectives", SHARDED),
    "moe_offload_fsdp_all_gather": (True, "collectives", SHARDED),
    "moe_offload_ep_all_gather": (
        True,
        "collectives",
        [*EP2, *cfg(moe_token_dispatcher_type="allgather")],
    ),
    "moe_router_dtype": ("fp32", "router_dtypes", []),
    "moe_router_load_balancing_type": ("seq_aux_loss", "gradient", cfg(moe_aux_loss_coeff=0.5)),
    "moe_aux_loss_coeff": (0.5, "gradient", cfg(moe_router_load_balancing_type="aux_loss")),
    "moe_z_loss_coeff": (0.5, "gradient", []),
    "moe_router_enable_expert_bias": (False, "gradient", DEEPSEEK),
    "moe_router_bias_update_rate": (0.5, "weights", DEEPSEEK),
    "moe_router_num_groups": (8, "gradient", DEEPSEEK),
    "moe_router_group_topk": (1, "gradient", DEEPSEEK),
    "moe_per_layer_logging": (True, "metric_names", []),
    "optimizer.optimizer": ("sgd", "weights", cfg(optimizer__use_distributed_optimizer=False)),
    "optimizer.lr": (0.5, "weights", []),
    "optimizer.min_lr": (5e-4, "weights", DECAY),
    "optimizer.weight_decay": (0.5, "weights", []),
    "optimizer.decoupled_weight_decay": (False, "weights", cfg(optimizer__weight_decay=0.5)),
    "optimizer.adam_beta1": (0.5, "weights", []),
    "optimizer.adam_beta2": (0.5, "weights", []),
    "optimizer.adam_eps": (0.5, "weights", []),
    "optimizer.sgd_momentum": (0.25, "weights", [*SGD, *cfg(optimizer__lr=0.1)]),
    "optimizer.use_distributed_optimizer": (False, "collectives", TWO),
    "optimizer.clip_grad": (0.5, "weights", [*SGD, *cfg(optimizer__lr=0.1)]),
    f"{DDP}.grad_reduce_in_fp32": (True, "collectives", [*TWO, "policy.precision=bfloat16"]),
    f"{DDP}.overlap_grad_reduce": (True, "collectives", TWO),
    f"{DDP}.bucket_size": (5000, "collectives", [*TWO, f"{CFG}.{DDP}.overlap_grad_reduce=true"]),
}
OVERRIDES = {
    "num_layers": (1, "gradient", []),
    "layernorm_epsilon": (0.5, "gradient", []),
    "softmax_scale": (0.5, "gradient", []),
    "moe_router_topk": (3, "gradient", []),
    "moe_router_pre_softmax": (True, "gradient", []),
    "moe_router_score_function": ("sigmoid", "gradient", []),
    "moe_router_topk_scaling_factor": (0.5, "gradient", []),
    "moe_router_num_groups": (8, "gradient", DEEPSEEK),
    "moe_router_group_topk": (1, "gradient", DEEPSEEK),
    "recompute_method": ("block", "saved_shapes", FULL),
    "recompute_num_layers": (2, "saved_shapes", FULL),
}
# Two optimizer steps on different tokens, so that momentum and its decay matter.
STEPS = [
    [train_group([1, 2, 3], [[4, 5, 6], [7, 8]]), train_group([9], [[0, 1], [2]])],
    [train_group([6, 5], [[4, 3, 2, 1], [9]], [1.0, -2.0]), train_group([8], [[8, 7], [6]])],
]
COLLECTIVE = re.compile(r"_?(all_?(reduce|gather|to_?all)|reduce_scatter|send$|recv$)")


@dataclass
class Observed:
    """What two optimizer steps show of a policy. Each list has one entry a rank."""

    gradient: dict  # of the first step, whole tensors by name
    metric_names: set
    built: list  # the backend's values, as the rank reads them back
    weights: list
    shapes: list
    modules: list
    saved_shapes: list  # of what autograd keeps
    collectives: list
    router_dtypes: list


def start_watching(worker):
    """On a rank: record each collective, and the type in which the routers compute."""
    worker.collectives, worker.router_dtypes = Counter(), set()
    worker.watching = contextlib.ExitStack()

    def watched(name, method):
        def call(group, tensors, *arguments, **more):
            first = tensors
            while isinstance(first, list):
                first = first[0]
            in_backward = torch._C._current_graph_task_id() != -1
            on_side_channel = "PARALLEL_GROUP" not in group.group_desc  # Megatron's own have that
            size = (first.numel(), str(first.dtype))
            worker.collectives[name, size, on_side_channel, in_backward] += 1
            return method(group, tensors, *arguments, **more)

        return call

    def note_dtype(_router, _inputs, outputs):
        worker.router_dtypes.add(str(outputs[0].dtype))

    groups = torch.distributed.ProcessGroup
    for name in filter(COLLECTIVE.match, dir(groups)):
        replacement = watched(name, getattr(groups, name))
        worker.watching.enter_context(mock.patch.object(groups, name, replacement))
    for router in worker.model.routers:
        router.register_forward_hook(note_dtype)
    probes.watch_saved_tensors(worker)


def stop_watching(worker):
    """On a rank: return its entry in each list of `Observed`."""
    worker.watching.close()
    gpt = worker.model.gpt
    return {
        "built": probes.built_values(worker),
        "weights": probes.weights(worker),
        "shapes": {name: tuple(tensor.shape) for name, tensor in gpt.named_parameters()},
        "modules": [type(module).__name__ for module in gpt.modules()],
        "saved_shapes": probes.saved_shapes(worker),
        "collectives": worker.collectives,
        "router_dtypes": worker.router_dtypes,
    }


@pytest.fixture(scope="module")
def observe(rig):
    @functools.cache
    def observe(*overrides):
        policy = rig.policy("loss_fn.reference_policy_kl_penalty=0", *overrides)
        policy.each(start_watching)
        try:
            (metrics, gradient), _ = [policy.train(groups) for groups in STEPS]
        finally:
            ranks = policy.each(stop_watching)
        by_rank = {name: [rank[name] for rank in ranks] for name in ranks[0]}
        return Observed(gradient, set(metrics), **by_rank)

    return observe


def largest_gap(first, second):
    """Return the largest difference in any element of the tensors that both have."""
    return max(np.abs(first[name] - second[name]).max() for name in first.keys() & second.keys())


def assert_effect(plain, flipped, effect, rounding=1e-5):
    """Check that `effect` changed, and that the first gradient changed only if it is the effect."""
    gap = largest_gap(plain.gradient, flipped.gradient)
    if effect == "gradient":
        assert gap > 1e-3
        return
    assert gap < rounding
    if effect == "weights":
        assert largest_gap(plain.weights[0], flipped.weights[0]) > 1e-5
    else:
        assert getattr(plain, effect) != getattr(flipped, effect)


def read_back(observed, field):
    return {value for rank in observed.built for name, value in rank if name == field}


def test_the_flips_cover_every_backend_key():
    backend = {path for path, key in all_keys() if isinstance(key.mark, Backend)}
    assert {f"{CFG}.{key}" for key in FLIPS} == backend
    only_take_zero = {"hidden_dropout", "attention_dropout"}
    assert OVERRIDABLE.keys() - OVERRIDES.keys() == only_take_zero


@pytest.mark.parametrize("needs", [[], TWO], ids=["one-rank", "two-ranks"])
def test_without_a_flip_nothing_differs(observe, needs):
    first, second = observe(*needs), observe.__wrapped__(*needs)
    np.testing.assert_equal(vars(first), vars(second))


@pytest.mark.parametrize("key", FLIPS)
def test_a_backend_key_has_its_effect(observe, key):
    value, effect, needs = FLIPS[key]
    flipped = observe(*needs, f"{CFG}.{key}={value}")
    assert read_back(flipped, key.replace(DDP, "ddp")) == {value}
    rounding = 1e-2 if "policy.precision=bfloat16" in needs else 1e-5
    assert_effect(observe(*needs), flipped, effect, rounding)


@pytest.mark.parametrize("field", OVERRIDES)
def test_a_model_override_has_its_effect(observe, field):
    value, effect, needs = OVERRIDES[field]
    flipped = observe(*needs, f"{CFG}.model_overrides.{field}={value}")
    assert read_back(flipped, field) == {value}
    assert_effect(observe(*needs), flipped, effect)


def test_the_parts_are_megatrons_and_get_the_recipes_values(rig):
    stated = cfg(
        optimizer__adam_beta1=0.5,
        optimizer__adam_eps=0.25,
        optimizer__weight_decay=0.125,
        env_vars={"NRM_PROBE": 7},
    )
    (found,) = rig.policy(*stated, layout=ONE).each(probes.structure)
    assert found["is_gpt"]
    assert found["ddp"] == "DistributedDataParallel"
    assert (found["optimizer"], found["inner"]) == ("DistributedOptimizer", "AdamW")
    group = found["group"]
    assert (group["betas"][0], group["eps"], group["weight_decay"]) == (0.5, 0.25, 0.125)
    assert found["env"] == "7"


def test_what_cannot_run_is_off_in_megatrons_own_config(rig):
    stated = {
        "moe_permute_fusion": True,
        "moe_enable_deepep": True,
        "moe_shared_expert_overlap": True,
    }
    policy = rig.policy(
        *DEEPSEEK,
        *cfg(**stated, moe_token_dispatcher_type="flex", inference_grouped_gemm_backend="x"),
    )
    ((is_megatrons, built),) = policy.each(probes.built_moe_fields)
    assert is_megatrons
    switched_off = dict.fromkeys(stated, False) | {"moe_token_dispatcher_type": "alltoall"}
    assert built.items() >= switched_off.items()
    assert policy.train([train_group([1, 2, 3], [[4, 5, 6], [7, 8]])])[0]["grad_norm"] > 0


def test_an_unstated_field_holds_the_installed_megatrons_default_not_our_copy(rig):
    (found,) = rig.policy().each(probes.field_under_another_default, "moe_aux_loss_coeff", 0.25)
    assert found == 0.25


def test_a_worker_fails_where_the_built_model_differs(rig):
    (message,) = rig.policy().each(probes.verify_after_changing, "moe_router_topk", 5)
    assert "moe_router_topk is 5, not 2" in message
