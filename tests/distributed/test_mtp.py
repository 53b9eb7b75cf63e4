"""Multi-token prediction (MTP): its loss against Transformers', in layouts, saved and exported."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from nemo_rl_moe.checkpoint.boxes import WEIGHT
from nemo_rl_moe.errors import InputError, RecipeError
from nemo_rl_moe.models.naming import renamed
from nemo_rl_moe.planner.case import Case
from nemo_rl_moe.planner.parameters import stage_counts
from nemo_rl_moe.rehearse.compare import difference
from nemo_rl_moe.spec.layout import Layout
from nemo_rl_moe.spec.resolved import ResolvedConfig
from tests.distributed.test_export import export
from tests.distributed.test_whole_export import config_of, tensors_in
from tests.support.families import family
from tests.support.mtp import Oracle, with_mtp
from tests.support.rig import apart, cfg, train_group
from tests.support.runs import Run, assert_close
from tests.support.trees import random_groups

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SCALE, DEPTHS = 0.3, 3
MTP = cfg(mtp_num_layers=DEPTHS, mtp_use_repeated_layer=True, mtp_loss_scaling_factor=SCALE)
DETACHED = cfg(mtp_detach_heads=True)
NO_OTHER_LOSS = "loss_fn.reference_policy_kl_penalty=0", "policy.train_global_batch_size=null"


def without_advantages():
    """Shared prompts, of which one is shorter than the depth, and episodes that branch."""
    groups = [
        train_group(
            [1, 2, 3, 4, 5, 6, 7, 8, 9], [[3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8, 9, 7], [6, 5], [7]]
        ),
        train_group([4], [[2, 7, 1, 8, 2, 8], [1, 8, 2], [9]]),
        *random_groups(3, count=1, turns=8),
    ]
    return [replace(group, advantages=[0.0] * len(group.episodes)) for group in groups]


def as_oracle(gradients, base, naming, folder):
    """Let Transformers load the gradients as if they were weights, so that it pairs the names."""
    shutil.copytree(base, folder)
    tensors = {name: each * 0 for name, each in load_file(base / "model.safetensors").items()}
    ours = {renamed(name, naming.published): torch.tensor(x) for name, x in gradients.items()}
    assert ours.keys() <= tensors.keys()
    tensors |= {name: x for name, x in tensors_in(base).items() if not x.is_floating_point()}
    save_file(tensors | ours, folder / "model.safetensors", {"format": "pt"})
    return Oracle(folder)


FAMILIES = ["deepseek_v3", "glm4_moe", "glm4_moe_lite", "qwen3_next", "qwen3_5", "qwen3_5_moe"]
FAMILIES += ["nemotron_super", "qwen4_moe", "qwen4_exp", "deepseek_v32", "glm_moe_dsa"]


@pytest.mark.rotating(core=["deepseek_v3"])
@pytest.mark.parametrize("name", FAMILIES)
def test_the_loss_and_its_gradients_are_transformers(rig, tiny, tmp_path, name):
    is_repeated = name != "glm4_moe"  # that one has a layer for each depth
    base = with_mtp(tiny, name, tmp_path / "base", layers=1 if is_repeated else DEPTHS)
    stated = f"policy.model_name={base}", *MTP, *cfg(mtp_use_repeated_layer=is_repeated)
    policy, groups = rig.policy(*stated, *NO_OTHER_LOSS), without_advantages()
    metrics, gradients = policy.train(groups)

    oracle = Oracle(base)
    losses, hits = oracle.losses(groups, DEPTHS)
    for depth, (loss, hit) in enumerate(zip(losses, hits, strict=True), start=1):
        assert metrics[f"mtp/mtp_{depth}_loss"] == pytest.approx(loss.item(), abs=1e-5)
        assert metrics[f"mtp/mtp_{depth}_acceptance_rate"] == pytest.approx(100 * hit.item())
    (SCALE * torch.stack(losses).mean()).backward()
    found = as_oracle(gradients, base, policy.spec.model.naming, tmp_path / "gradients")
    # Behind a delta net, a small element rounds as the tensor's largest does.
    share = 5e-5 if name.startswith("qwen") else 0
    if name == "qwen3_5_moe":  # rounding its weights once more moves the oracle's own by 2e-4
        share = 4e-4
    for (key, expected), own in zip(oracle.named_parameters(), found.parameters(), strict=True):
        wanted = torch.zeros_like(own) if expected.grad is None else expected.grad
        atol = max(1e-5, share * wanted.abs().max().item())
        np.testing.assert_allclose(own.data, wanted, atol=atol, rtol=1e-4, err_msg=key)


@pytest.mark.rotating
@pytest.mark.parametrize("kind", ["aux_loss", "seq_aux_loss"])
def test_its_routers_get_the_auxiliary_losses(rig, tiny, tmp_path, kind):
    """The losses' formulas, on the logits of Transformers' routers in each sequence and depth."""
    base, depths = with_mtp(tiny, "deepseek_v3", tmp_path / "base"), 2
    group = train_group([1, 2, 3, 4], [[5, 6], [7, 8, 9, 1, 2], [3, 3, 1]], [0.0] * 3)
    oracle, seen = Oracle(base), []
    gate = oracle.mtp.layers[0].mtp_block.mlp.gate
    gate.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0] @ gate.weight.T))
    oracle.losses([group], depths)

    def switch_loss(logits):
        scores, (_, _, chosen) = logits.sigmoid(), route(logits)
        load = torch.bincount(chosen.flatten(), minlength=len(gate.weight)) / chosen.numel()
        return len(load) * (load * (scores / scores.sum(1, keepdim=True)).mean(0)).sum()

    def route(logits):
        """Transformers' own choice, from hidden states that give these logits."""
        return gate.forward(logits.detach() @ torch.linalg.pinv(gate.weight.detach()).T)

    loss = 0
    for own in (seen[depth::depths] for depth in range(depths)):
        balance = (
            switch_loss(torch.cat(own)) if kind == "aux_loss" else sum(map(switch_loss, own)) / 3
        )
        loss += (0.01 * balance + 0.001 * torch.cat(own).logsumexp(1).square().mean()) / depths
    (expected,) = torch.autograd.grad(loss, gate.weight)

    stated = cfg(
        moe_router_load_balancing_type=kind, moe_aux_loss_coeff=0.01, moe_z_loss_coeff=0.001
    )
    stated += [*MTP, *cfg(mtp_num_layers=depths, mtp_loss_scaling_factor=1e-9), *NO_OTHER_LOSS]
    policy = rig.policy(f"policy.model_name={base}", *stated, layout=Layout(2, tp=2, ep=2))
    name = f"model.layers.{len(oracle.model.model.layers)}.mlp.gate.weight"
    np.testing.assert_allclose(policy.train([group])[1][name], expected, atol=1e-7, rtol=1e-4)


@pytest.mark.rotating
def test_its_experts_are_scaled_by_the_load_of_transformers_router(rig, tiny, tmp_path):
    base, group = with_mtp(tiny, "deepseek_v3", tmp_path / "base"), without_advantages()[0]
    oracle, chosen = Oracle(base), []
    gate = oracle.mtp.layers[0].mtp_block.mlp.gate
    gate.register_forward_hook(lambda _, __, output: chosen.append(output[2].flatten()))
    oracle.losses([group], DEPTHS)
    load = torch.cat(chosen).bincount(minlength=len(gate.weight)).numpy()

    stated = f"policy.model_name={base}", *MTP, *NO_OTHER_LOSS
    stated += (*cfg(num_layers_in_first_pipeline_stage=1),)
    layout = Layout(4, pp=2, ep=2)
    plain, scaled = (
        rig.policy(*stated, *cfg(moe_gradient_scale=on), layout=layout).train([group])[1]
        for on in (False, True)
    )
    assert len(set(load)) > 2
    for expert, own in enumerate(load):
        name = f"model.layers.3.mlp.experts.{expert}.down_proj.weight"
        assert plain[name].any() == bool(own)
        np.testing.assert_allclose(scaled[name], plain[name] * load.mean() / max(own, 1), rtol=1e-5)


BALANCED = cfg(moe_router_load_balancing_type="aux_loss", moe_aux_loss_coeff=0.1)
DEEPSEEK = ["policy.model_name=random:deepseek_v3", *MTP, *cfg(moe_router_bias_update_rate=0.01)]
NEMOTRON = [*family("nemotron_h", num_nextn_predict_layers=1), *MTP, *DETACHED]
TIED = [*family("qwen3_5", tie_word_embeddings=True), *MTP]
OVERLAPPED = cfg(distributed_data_parallel_config__overlap_grad_reduce=True)
RECOMPUTED = cfg(activation_checkpointing=True)
IN_PART = [*RECOMPUTED, *cfg(recompute_granularity="selective", recompute_modules=["moe"])]
LAYOUTS = {
    "dp ep pp": (DEEPSEEK, Layout(4, pp=2, ep=2), [*RECOMPUTED, *OVERLAPPED]),
    "tp cp": (DEEPSEEK, Layout(4, tp=2, cp=2, ep=2), IN_PART),
    "balanced": ([*DEEPSEEK, *BALANCED], Layout(4, pp=2, ep=2), RECOMPUTED),
    "balanced streams": ([*family("qwen4_moe", ple_layer_ids=[]), *MTP, *BALANCED], Layout(2), []),
    "scaled": ([*NEMOTRON, *cfg(moe_gradient_scale=True)], Layout(4, tp=2, pp=2, ep=2), RECOMPUTED),
    "sharded": (DEEPSEEK, Layout(2), cfg(moe_shard_expert_weights=True)),
    "engine apart": (DEEPSEEK, Layout(1), apart(1)),
    "detached": (NEMOTRON, Layout(4, pp=2, ep=2), [*RECOMPUTED, *OVERLAPPED]),
    "streams": ([*family("qwen4_moe", ple_layer_ids=[]), *MTP], Layout(4, tp=2, pp=2), RECOMPUTED),
    "tied": (TIED, Layout(4, tp=2, pp=2), cfg(sequence_parallel=False)),
}


@pytest.mark.rotating
@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_gives_one_ranks_numbers(rig, name):
    run, layout, switches = LAYOUTS[name]
    reference, other = rig.reference(*run), rig.trace(*run, *switches, layout=layout)
    found = difference(reference, other)
    assert found.agrees, str(found)
    for expected, metrics in zip(reference.metrics, other.metrics, strict=True):
        keys = [key for key in expected if "mtp/" in key or key == "train/grad_norm"]
        assert len(keys) > 2 * DEPTHS
        assert [metrics[key] for key in keys] == pytest.approx([expected[k] for k in keys], 1e-4)


@pytest.mark.rotating
def test_detached_heads_leave_the_policy_as_it_trains_without_them(rig):
    plain = [*family("nemotron_h", num_nextn_predict_layers=1), *cfg(optimizer__clip_grad=0.01)]
    without, detached = rig.reference(*plain), rig.reference(*plain, *MTP, *DETACHED)
    for expected, metrics in zip(without.metrics, detached.metrics, strict=True):
        assert min(metrics["train/mtp/grad_norm"], expected["train/grad_norm"]) > 0.01
        for key in ("train/grad_norm", "train/loss"):
            assert metrics[key] == pytest.approx(expected[key], abs=1e-5)


def parameters(worker):
    return worker.describe().parameters, worker.describe().trainable


@pytest.mark.rotating
def test_plan_counts_what_each_stage_holds(rig):
    layout = Layout(2, pp=2)
    case = Case.of(ResolvedConfig.of(rig.recipe(*DEEPSEEK, layout=layout)))
    planned = [stage_counts(case, stage) for stage in range(2)]
    found = rig.policy(*DEEPSEEK, layout=layout).each(parameters)
    assert found == [(each.held, each.trained) for each in planned]


@pytest.mark.rotating
def test_a_run_resumes_in_another_layout_and_exports_the_layer_as_trained(rig, tiny, tmp_path):
    base, layer = with_mtp(tiny, "deepseek_v3", tmp_path / "base"), "model.layers.3."
    stored = tensors_in(base)
    copies = {"embed_tokens": "model.embed_tokens", "shared_head.head": "lm_head"}
    stored |= {f"{layer}{c}.weight": stored[f"{o}.weight"].clone() for c, o in copies.items()}
    save_file(stored, base / "model.safetensors", {"format": "pt"})
    stated = f"policy.model_name={base}", *MTP, "grpo.max_num_steps=2"
    whole, resumed = (Run(rig, tmp_path / name, *stated) for name in ("whole", "resumed"))
    whole.train()
    uneven = cfg(num_layers_in_first_pipeline_stage=1)
    resumed.train("grpo.max_num_steps=1", *uneven, layout=Layout(2, pp=2))
    with pytest.raises(InputError, match="MTP layers that train was 1 and is 0"):
        resumed.train(*cfg(mtp_num_layers=0))
    resumed.train()
    assert_close(resumed.tensors(2), whole.tensors(2), atol=1e-4)

    out, text = tmp_path / "out", tmp_path / "text"
    export(tmp_path / "whole" / "checkpoints", out)
    exported = tensors_in(out)
    assert exported.keys() == stored.keys() and config_of(out)["num_nextn_predict_layers"] == 1
    trained = whole.tensors(2)
    for name in (f"{layer}eh_proj.weight", f"{layer}mlp.shared_experts.up_proj.weight"):
        assert not torch.equal(exported[name], stored[name])
        assert torch.equal(exported[name], torch.tensor(trained[f"{WEIGHT}/{name}"]))
    for copy, original in copies.items():
        assert torch.equal(exported[f"{layer}{copy}.weight"], exported[f"{original}.weight"])
    export(tmp_path / "whole" / "checkpoints", text, "--text-only")
    assert not [name for name in tensors_in(text) if layer in name]


@pytest.mark.rotating
def test_files_without_the_layer_are_refused(rig, tiny):
    with pytest.raises(RecipeError, match=r"lack mtp\.pre_fc_norm_embedding\.weight"):
        rig.policy(tiny.override("qwen3_next"), *MTP)
