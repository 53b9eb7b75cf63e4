"""Distillation's formulas, and what `check`, `explain` and `plan` say of a teacher."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_rl_moe.algorithms.loss import ChosenLogits
from nemo_rl_moe.algorithms.losses.topk_kl import token_losses
from nemo_rl_moe.config.loading import read_recipe
from nemo_rl_moe.errors import RecipeError
from nemo_rl_moe.jobs.inputs import named_files
from nemo_rl_moe.spec.layout import Layout, Placement, Pool
from nemo_rl_moe.spec.resolved import ResolvedConfig
from nemo_rl_moe.trainer.prepare import prepare
from tests.support.commands import document, run
from tests.support.distillation import PLACEMENT, dense_kl, nemo_rls_loss, opd
from tests.support.rig import findings

RECIPE, CFG, OPD = "quickstart-distillation", "teacher.megatron_cfg", "on_policy_distillation"
LOSSES = st.fixed_dictionaries(
    {
        "kl_type": st.sampled_from(["forward", "reverse", "mixed"]),
        "mixed_kl_weight": st.floats(0, 1),
        "zero_outside_topk": st.booleans(),
    }
)


def assert_same_loss_and_gradient(seed, k, cfg, expected_of):
    generator = torch.Generator().manual_seed(seed)
    student, teacher = 3 * torch.randn(2, 6, 11, generator=generator, dtype=torch.float64)
    student.requires_grad_()
    top = teacher.topk(k)
    entropy = torch.distributions.Categorical(logits=student).entropy()
    chosen = ChosenLogits(student.gather(1, top.indices), None, student.logsumexp(1), entropy)
    both = token_losses(chosen, top.values, cfg).mean(), expected_of(student, teacher)
    ours, theirs = ((loss, *torch.autograd.grad(loss, student)) for loss in both)
    torch.testing.assert_close(ours, theirs, atol=1e-11, rtol=1e-12)


@given(st.integers(0, 99), st.integers(1, 11), LOSSES)
def test_the_loss_is_the_kl_of_its_definition(seed, k, cfg):
    assert_same_loss_and_gradient(seed, k, cfg, lambda *both: dense_kl(*both, k, **cfg).mean())


@settings(max_examples=12)
@given(seed=st.integers(0, 99), k=st.integers(1, 11), cfg=LOSSES)
def test_the_loss_is_nemo_rls(outside_data, seed, k, cfg):
    def theirs(*both):
        return nemo_rls_loss(outside_data, *both, k, SimpleNamespace(**cfg))

    assert_same_loss_and_gradient(seed, k, cfg, theirs)


@pytest.mark.parametrize(
    ("overrides", "key", "text"),
    [
        (["teacher=null"], "teacher.model_name", "teacher.model_name is required"),
        (["teacher.model_name=random:lama"], "teacher.model_name", "Did you mean llama?"),
        (["teacher.model_name=Qwen/Qwen3-32B"], "teacher.model_name", "vocabulary: 151,936 tokens"),
        (
            [f"{CFG}.tensor_model_parallel_size=4"],
            f"{CFG}.tensor_model_parallel_size",
            "shares the",
        ),
        ([f"{CFG}.expert_model_parallel_size=2"], f"{CFG}.expert_model_parallel_size", "is dense"),
        ([f"{CFG}.fp8_cfg.enabled=true"], f"{CFG}.fp8_cfg.enabled", "is unsupported"),
        (["teacher.resources.gpus_per_node=2"], "teacher.resources", "no GPUs.\n  They come out"),
        (["teacher.resources={num_nodes: 2, gpus_per_node: 1}"], "teacher.resources", "2 nodes"),
        (["distillation.topk_logits_k=1"], "distillation.topk_logits_k", "nothing is learned"),
        (
            ["teacher.hf_config_overrides.max_position_embeddings=64"],
            "policy.max_total_sequence_length",
            "For the teacher, policy.max_total_sequence_length = 512 is past the model's 64",
        ),
    ],
)
def test_a_teachers_fault_is_reported_under_its_own_key(overrides, key, text):
    (finding,) = [each for each in findings(RECIPE, *overrides) if each.key == key]
    assert text in finding.message


@pytest.mark.parametrize(
    ("overrides", "key", "text"),
    [
        ([f"{OPD}.enabled=false"], "grpo.adv_estimator.name", "needs teachers"),
        (["grpo.adv_estimator.name=grpo"], f"{OPD}.enabled", "nothing would ask"),
        (["data.train.1.name=word"], "data.train.1", "has no teacher"),
        (["data.train.1.name=word"], f"{OPD}.teacher_model_by_agent_name.words", "mean word?"),
        ([f"{OPD}.default_teacher_alias=sum"], f"{OPD}.default_teacher_alias", "mean sums?"),
        (
            [f"{PLACEMENT}.teacher_overrides.sums.tensor_parallel_size=2"],
            f"{PLACEMENT}.teacher_overrides.sums.tensor_parallel_size",
            "is not a known key",
        ),
        (
            [f"{PLACEMENT}.default_teacher_cfg.precision=fp8"],
            f"{PLACEMENT}.default_teacher_cfg.precision",
            "it must be float32 or bfloat16",
        ),
        (
            [f"{PLACEMENT}={{enabled: true, default_teacher_cfg: {{num_nodes: many}}}}"],
            f"{PLACEMENT}.default_teacher_cfg.num_nodes",
            "a whole number",
        ),
    ],
)
def test_opd_refuses_teachers_that_do_not_suit_the_sources(overrides, key, text):
    found = findings("quickstart", *opd(sums="random:llama", words="random:qwen2"), *overrides)
    (finding,) = {each for each in found if each.key == key}
    assert text in finding.message


def test_opd_loads_a_model_once_and_takes_its_nodes_out_of_the_clusters():
    stated = opd(sums="random:llama", words="random:qwen2", more="random:llama")
    stated += ["cluster={num_nodes: 6, gpus_per_node: 4}", f"{PLACEMENT}.enabled=true"]
    stated += [
        f"{PLACEMENT}.default_teacher_cfg={{tensor_model_parallel_size: 2, precision: bf16}}"
    ]
    stated += [f"{PLACEMENT}.teacher_overrides.words={{num_nodes: 2, gpus_per_node: 2}}"]
    stated += ["policy.generation.colocated={enabled: false, resources: {num_nodes: 1}}"]
    resolved = ResolvedConfig.of(read_recipe("quickstart", stated))
    assert findings("quickstart", *stated) == []
    assert resolved.placement == Placement(Pool(2, 4), Pool(1, 4), (Pool(1, 4), Pool(2, 2)))
    assert {name: (role.layout, role.fields.bf16) for name, role in resolved.roles.items()} == {
        "sums teacher": (Layout(4, tp=2), True),
        "words teacher": (Layout(4, tp=2), True),
    }


def test_a_frozen_teacher_ignores_the_keys_that_train_or_generate():
    stated = [f"{CFG}.peft.enabled=true", f"{CFG}.optimizer.lr=1", "teacher.generation.top_k=0.5"]
    notes = findings(RECIPE, *stated, level="note")
    assert {each.key for each in notes} == {
        f"{CFG}.peft",
        f"{CFG}.optimizer",
        "teacher.generation.top_k",
    }
    assert findings(RECIPE, *stated) == []
    teacher = ResolvedConfig.of(read_recipe(RECIPE, stated)).roles["teacher"]
    assert not teacher.get("policy.megatron_cfg.peft.enabled")


def test_a_teacher_whose_tokens_have_other_ids_is_refused(tiny, tmp_path):
    folder = shutil.copytree(tiny.folder("llama"), tmp_path / "teacher")
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"] |= {"3": 4, "4": 3}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    # The policy's tokenizer is named for it too, as a copy of `policy` by a YAML anchor would.
    stated = [f"teacher.model_name={folder}", f"teacher.tokenizer.name={tiny.folder('llama')}"]
    recipe = read_recipe(RECIPE, [tiny.override("qwen3_moe"), *stated])
    with pytest.raises(RecipeError, match="the token '3' is 4 there, and 3 in the policy's"):
        prepare(recipe)
    assert folder in [each.path for each in named_files(recipe)]


def test_explain_shows_the_teachers_values_and_their_keys():
    found = document("explain", RECIPE, f"{CFG}.context_parallel_size=2")
    own = found["roles"]["teacher"]
    assert own["context_parallel_size"]["key"] == f"{CFG}.context_parallel_size"
    assert (own["hidden_size"]["value"], found["backend"]["hidden_size"]["value"]) == (32, 64)


LARGE = [
    "policy={model_name: Qwen/Qwen3-1.7B, precision: bfloat16, max_total_sequence_length: 4096}",
    "policy.megatron_cfg.expert_model_parallel_size=1",
    "teacher.model_name=Qwen/Qwen3-32B",
    "cluster={device: cuda, gpus_per_node: 8}",
]
PARAMETERS = 32_762_123_264


def test_plan_counts_a_teacher_on_the_device_in_its_turn_and_on_the_host_otherwise():
    found = document("plan", RECIPE, *LARGE, f"{CFG}.tensor_model_parallel_size=4")
    assert found["roles"]["teacher"]["parameters"] == PARAMETERS
    (stage,) = found["stages"]
    turn, training = stage["device"]["teacher"], stage["device"]["training"]
    assert turn["teacher weights"] == pytest.approx(2 * PARAMETERS / 4, rel=1e-3)
    assert turn["weights"] == training["weights"]
    assert "optimizer" not in turn and "teacher weights" not in training
    assert stage["host"]["teacher"]["optimizer"] == training["optimizer"]
    assert stage["host"]["training"]["teacher weights"] == turn["teacher weights"]
    assert found["fits"]


@pytest.mark.parametrize("own", [[], ["teacher.resources.gpus_per_node=4"]])
def test_plan_names_the_teachers_keys_where_it_does_not_fit(own):
    found = document("plan", RECIPE, *LARGE, *own, "--gpu", "48")
    assert not found["fits"] and not found["alternatives"]
    assert found["peak_bytes"] > 2 * PARAMETERS
    assert f"{CFG}.moe_shard_expert_weights" in found["largest_term"]["remedy"]
    assert "until the teacher fits" in run("plan", RECIPE, *LARGE, *own, "--gpu", "48").output
