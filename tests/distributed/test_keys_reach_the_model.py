"""Flip every honoured backend key in turn, and find it in what was built."""

import pytest

from nemo_rl_moe.config.keys import all_keys
from nemo_rl_moe.config.schema.marks import Backend
from nemo_rl_moe.spec.effective import OVERRIDABLE
from nemo_rl_moe.spec.layout import Layout
from tests.support import probes
from tests.support.rig import CFG, ONE, branches, cfg

DDP, TWO = "distributed_data_parallel_config", Layout(2)
THREE_LAYERS = ["policy.hf_config_overrides.num_hidden_layers=3", *Layout(2, pp=2).overrides()]
DEEPSEEK, FULL = ["policy.model_name=random:deepseek_v3"], cfg(activation_checkpointing=True)

# key: a value that the quickstart does not have, and what else it needs
FLIPS = {
    "tensor_model_parallel_size": (2, [*TWO.overrides(), *cfg(sequence_parallel=True)]),
    "sequence_parallel": (True, Layout(2, tp=2).overrides()),
    "pipeline_model_parallel_size": (2, TWO.overrides()),
    "context_parallel_size": (2, TWO.overrides()),
    "expert_model_parallel_size": (2, TWO.overrides()),
    "expert_tensor_parallel_size": (2, TWO.overrides()),
    "num_layers_in_first_pipeline_stage": (2, THREE_LAYERS),
    "num_layers_in_last_pipeline_stage": (2, THREE_LAYERS),
    "moe_grouped_gemm": (False, []),
    "moe_token_dispatcher_type": ("allgather", []),
    "moe_expert_precision": ("mxfp8", []),
    "moe_gradient_scale": (True, []),
    "moe_shard_expert_weights": (True, TWO.overrides()),
    "moe_offload_all_gathers": (True, []),
    "moe_offload_fsdp_all_gather": (True, [*TWO.overrides(), *cfg(moe_shard_expert_weights=True)]),
    "moe_offload_ep_all_gather": (
        True,
        [*Layout(2, ep=2).overrides(), *cfg(moe_token_dispatcher_type="allgather")],
    ),
    "moe_router_dtype": ("fp32", []),
    "moe_router_load_balancing_type": ("seq_aux_loss", []),
    "moe_aux_loss_coeff": (0.5, []),
    "moe_z_loss_coeff": (0.5, []),
    "moe_router_enable_expert_bias": (False, DEEPSEEK),
    "moe_router_bias_update_rate": (0.5, DEEPSEEK),
    "moe_router_num_groups": (8, DEEPSEEK),
    "moe_router_group_topk": (1, DEEPSEEK),
    "moe_per_layer_logging": (True, []),
    "optimizer.optimizer": ("sgd", cfg(optimizer__use_distributed_optimizer=False)),
    "optimizer.lr": (0.5, []),
    "optimizer.min_lr": (1e-5, []),
    "optimizer.weight_decay": (0.5, []),
    "optimizer.adam_beta1": (0.5, []),
    "optimizer.adam_beta2": (0.5, []),
    "optimizer.adam_eps": (0.5, []),
    "optimizer.sgd_momentum": (0.5, []),
    "optimizer.use_distributed_optimizer": (False, []),
    "optimizer.clip_grad": (0.5, []),
    f"{DDP}.grad_reduce_in_fp32": (True, []),
    f"{DDP}.overlap_grad_reduce": (True, []),
    f"{DDP}.bucket_size": (5000, [f"{CFG}.{DDP}.overlap_grad_reduce=true"]),
}
OVERRIDES = {
    "num_layers": (1, []),
    "layernorm_epsilon": (0.5, []),
    "softmax_scale": (0.5, []),
    "moe_router_topk": (3, []),
    "moe_router_pre_softmax": (True, []),
    "moe_router_score_function": ("sigmoid", []),
    "moe_router_topk_scaling_factor": (0.5, []),
    "moe_router_num_groups": (8, DEEPSEEK),
    "moe_router_group_topk": (1, DEEPSEEK),
    "recompute_method": ("block", FULL),
    "recompute_num_layers": (2, FULL),
}


def shown(policy, field):
    return {
        value for rank in policy.each(probes.built_values) for name, value in rank if name == field
    }


def test_the_flips_cover_every_backend_key():
    assert {f"{CFG}.{key}" for key in FLIPS} == {
        path for path, key in all_keys() if isinstance(key.mark, Backend)
    }
    assert OVERRIDABLE.keys() - OVERRIDES.keys() == {
        "hidden_dropout",
        "attention_dropout",
    }  # these only take 0


@pytest.mark.parametrize("key", FLIPS)
def test_a_backend_key_shows_in_what_was_built(rig, key):
    value, needs = FLIPS[key]
    assert shown(rig.policy(*needs, f"{CFG}.{key}={value}"), key.replace(DDP, "ddp")) == {value}


@pytest.mark.parametrize("field", OVERRIDES)
def test_a_model_override_shows_and_changes_only_what_it_should(rig, field):
    value, needs = OVERRIDES[field]
    norms = []
    for overrides in ([], [f"{CFG}.model_overrides.{field}={value}"]):
        policy = rig.policy(*needs, *overrides)
        norms.append(policy.train([branches([1, 2, 3], [[4, 5, 6], [7, 8]])])[0]["grad_norm"])
    assert shown(policy, field) == {value}
    assert (norms[0] == pytest.approx(norms[1], rel=1e-5)) == field.startswith("recompute")


def test_the_parts_are_megatrons_and_get_the_recipes_values(rig):
    stated = cfg(
        optimizer__adam_beta1=0.5,
        optimizer__adam_eps=0.25,
        optimizer__weight_decay=0.125,
        env_vars={"NRM_PROBE": 7},
    )
    (found,) = rig.policy(*stated, layout=ONE).each(probes.structure)
    assert found["is_gpt"]
    assert (found["ddp"], found["optimizer"], found["inner"]) == (
        "DistributedDataParallel",
        "DistributedOptimizer",
        "AdamW",
    )
    assert (found["group"]["betas"][0], found["group"]["eps"], found["group"]["weight_decay"]) == (
        0.5,
        0.25,
        0.125,
    )
    assert found["env"] == "7"


def test_workers_apply_the_recipe_to_megatrons_own_config_and_then_switch_off_what_cannot_run(rig):
    stated = {
        "moe_permute_fusion": True,
        "moe_enable_deepep": True,
        "moe_shared_expert_overlap": True,
    }
    policy = rig.policy(
        *DEEPSEEK,
        *cfg(**stated, moe_token_dispatcher_type="flex", inference_grouped_gemm_backend="x"),
    )
    ((is_megatrons, applied, built),) = policy.each(probes.config_around_apply_moe_config)
    assert is_megatrons
    assert applied.items() >= (stated | {"moe_token_dispatcher_type": "flex"}).items()
    assert (
        built.items()
        >= (dict.fromkeys(stated, False) | {"moe_token_dispatcher_type": "alltoall"}).items()
    )
    assert policy.train([branches([1, 2, 3], [[4, 5, 6], [7, 8]])])[0]["grad_norm"] > 0


def test_an_unstated_field_holds_the_installed_megatrons_default_not_our_copy(rig):
    assert rig.policy().each(probes.field_under_another_default, "moe_aux_loss_coeff", 0.25) == [
        0.25
    ]


def test_a_worker_fails_where_the_built_model_differs(rig):
    (message,) = rig.policy().each(probes.verify_after_changing, "moe_router_topk", 5)
    assert "moe_router_topk is 5, not 2" in message
