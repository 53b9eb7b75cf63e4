"""Distillation by top-k logits and by the `opd` estimator, against Transformers and TRL."""

import copy

import numpy as np
import pytest
import torch

from nemo_rl_moe.config.loading import read_recipe
from nemo_rl_moe.rehearse.compare import assemble, difference, prob_error
from nemo_rl_moe.rehearse.run import Rehearsal
from nemo_rl_moe.rehearse.shrink import covering_layouts
from nemo_rl_moe.spec.layout import Layout
from nemo_rl_moe.spec.resolved import ResolvedConfig
from nemo_rl_moe.trainer.launch import launch
from tests.support.distillation import PLACEMENT, WatchingLogits, dense_kl, in_layout, opd, top_k
from tests.support.rig import ONE, apart, cfg
from tests.support.runs import Run, assert_close

TURNS = [
    "data.default.environment=nemo_rl_moe.rehearse.script:Environment",
    "policy.max_total_sequence_length=40",
    "policy.sequence_packing.train_mb_tokens=60",
]
LORA = cfg(peft__enabled=True, peft__lora_B_init_method="xavier")
MOE_TEACHER = ["teacher.hf_config_overrides.initializer_range=0.2"]
TEACHER_CFG, TP2 = "teacher.megatron_cfg", Layout(2, tp=2, etp=2)


def first_step(rig, tmp_path, *overrides, layout=ONE, cluster=None):
    """A run's first metrics, its sampled groups, and its gradients by name."""
    seen = []
    recipe = rig.recipe(*overrides, f"logger.log_dir={tmp_path}", layout=layout)
    recipe = recipe.with_overrides([f"{recipe.algorithm.key('max_num_steps')}=1"])
    launch(recipe, cluster or rig.cluster, lambda *step: seen.append(step), quiet=True)
    ((metrics, rollout, result),) = seen
    return metrics, rollout.groups, assemble(result.gradients[0])


def in_float64(tiny, name):
    model = copy.deepcopy(tiny.model(name)).double()
    model.set_experts_implementation("eager")
    model.zero_grad()
    return model


def logits_of(model, groups):
    """The logits that predict the groups' loss tokens, and those tokens."""
    logits, targets = [], []
    for group in groups:
        for episode in group.episodes:
            tokens = torch.tensor([*group.prompt.tokens, *episode.tokens])
            first, mask = len(group.prompt.tokens), torch.tensor(episode.loss_mask)
            logits.append(model(tokens[None]).logits[0, first - 1 : -1][mask])
            targets.append(tokens[first:][mask])
    return torch.cat(logits), torch.cat(targets).long()


def assert_gradients(gradients, model):
    largest = max(float(weight.grad.abs().max()) for weight in model.parameters())
    for name, weight in model.named_parameters():
        np.testing.assert_allclose(gradients[name], weight.grad, atol=2e-5 * largest, err_msg=name)


@pytest.mark.rotating(core=["zero outside, in turns, TP"])
@pytest.mark.parametrize(
    ("loss", "more", "layout"),
    [
        pytest.param({"kl_type": "forward"}, [], ONE, id="forward"),
        pytest.param({"kl_type": "reverse"}, ["policy.logprob_chunk_size=3"], ONE, id="reverse"),
        pytest.param(
            {"kl_type": "mixed", "mixed_kl_weight": 0.3, "zero_outside_topk": True},
            [*TURNS, *in_layout(TEACHER_CFG, TP2)],
            TP2,
            id="zero outside, in turns, TP",
        ),
    ],
)
def test_the_top_k_loss_and_gradients_are_transformers(rig, tiny, tmp_path, loss, more, layout):
    stated = [tiny.override("llama"), *top_k(tiny.folder("qwen3_moe"), **loss), *more]
    stated.append("policy.generation.temperature=0.8")
    metrics, groups, gradients = first_step(rig, tmp_path, *stated, layout=layout)
    has_observations = not all(each.loss_mask.all() for group in groups for each in group.episodes)
    assert has_observations == (TURNS[0] in more)

    student, teacher = in_float64(tiny, "llama"), in_float64(tiny, "qwen3_moe")
    own, theirs = logits_of(student, groups)[0] / 0.8, logits_of(teacher, groups)[0] / 0.8
    expected = dense_kl(own, theirs.detach(), 5, **loss).mean()
    expected.backward()
    assert metrics["train/loss"] == pytest.approx(expected.item(), rel=1e-5)
    entropy = torch.distributions.Categorical(logits=own).entropy().mean()
    assert metrics["train/entropy"] == pytest.approx(entropy.item(), rel=1e-5)
    assert metrics["train/token_mult_prob_error"] == pytest.approx(1, abs=1e-4)
    assert_gradients(gradients, student)


@pytest.mark.rotating
@pytest.mark.parametrize(("kl_type", "beta"), [("forward", 0.0), ("reverse", 1.0)])
def test_over_the_whole_vocabulary_it_is_trls_trainer(rig, tiny, tmp_path, kl_type, beta):
    from datasets import Dataset
    from transformers import AutoTokenizer
    from trl import DistillationConfig, DistillationTrainer

    stated = [tiny.override("llama"), *top_k(tiny.folder("qwen3_moe"), 64, kl_type=kl_type)]
    metrics, groups, gradients = first_step(rig, tmp_path, *stated)

    student, teacher = (copy.deepcopy(tiny.model(name)) for name in ("llama", "qwen3_moe"))
    trainer = DistillationTrainer(
        student,
        teacher,
        DistillationConfig(tmp_path / "trl", beta=beta, bf16=False, use_cpu=True, report_to="none"),
        Dataset.from_dict({"prompt": ["1"]}),
        processing_class=AutoTokenizer.from_pretrained(tiny.folder("llama"), pad_token="<eos>"),
    )
    inputs = {}
    for name, rows in {
        "prompt": [group.prompt.tokens for group in groups for _ in group.episodes],
        "completion": [each.tokens for group in groups for each in group.episodes],
    }.items():
        rows = [torch.tensor(row).long() for row in rows]
        inputs[f"{name}_ids"] = torch.nn.utils.rnn.pad_sequence(rows, True)
        inputs[f"{name}_mask"] = torch.nn.utils.rnn.pad_sequence(map(torch.ones_like, rows), True)
    student.zero_grad()
    expected = trainer.compute_loss(trainer.model, inputs)
    expected.backward()
    assert metrics["train/loss"] == pytest.approx(expected.item(), rel=1e-5)
    assert_gradients(gradients, student)


def test_opd_takes_each_tokens_advantage_from_its_sources_teacher(rig, tiny, tmp_path):
    names = {"sums": "qwen3_moe", "words": "deepseek_v3"}
    stated = [*opd(**{source: tiny.folder(name) for source, name in names.items()}), *TURNS]
    stated += ["grpo.num_prompts_per_step=6", "grpo.num_generations_per_prompt=1"]
    stated += ["grpo.advantage_clip_high=0.5"]
    metrics, groups, gradients = first_step(rig, tmp_path, tiny.override("llama"), *stated)
    assert {group.prompt.data_source for group in groups} == names.keys()

    def logprobs(model, of_groups):
        return -torch.nn.functional.cross_entropy(*logits_of(model, of_groups), reduction="none")

    student = in_float64(tiny, "llama")
    teachers = {source: in_float64(tiny, name) for source, name in names.items()}
    own = logprobs(student, groups)
    gaps = (
        torch.cat([logprobs(teachers[g.prompt.data_source], [g]) for g in groups]) - own
    ).detach()
    (-gaps.clamp(max=0.5) * own).mean().backward()
    assert gaps.max() > metrics["train/advantage_max"] == 0.5
    assert metrics["train/teacher_kl"] == pytest.approx(-gaps.mean().item(), abs=1e-5)
    assert_gradients(gradients, student)


@pytest.mark.rotating(core=["top-k"])
@pytest.mark.parametrize("kind", ["top-k", "opd"])
def test_prompts_alone_are_enough(rig, write, tmp_path, kind):
    stated = top_k("random:llama") if kind == "top-k" else opd(prompts="random:llama")
    rows = write("prompts.jsonl", "".join(f'{{"input": "{number}="}}\n' for number in range(20)))
    stated += ["data=null", f"data.train={{data_path: {rows}, split_validation_size: 0.2}}"]
    stated.append(f"{'distillation' if kind == 'top-k' else 'grpo'}.val_at_end=true")
    (step,) = Run(rig, tmp_path, *stated).train("checkpointing=null").metrics()[-1:]
    assert step["train/grad_norm"] > 0
    assert step["validation/loss"] > 0
    assert not any("reward" in name or "accuracy" in name for name in step), step


@pytest.mark.rotating(core=["top-k"])
@pytest.mark.parametrize("kind", ["top-k", "opd"])
def test_a_student_that_is_its_own_teacher_has_no_gradient(rig, tiny, tmp_path, kind):
    folder = tiny.folder("qwen3_moe")
    stated = opd(itself=folder)
    if kind == "top-k":
        stated = [*top_k(folder), f"{TEACHER_CFG}.moe_router_dtype=fp64"]
    metrics, _, _ = first_step(rig, tmp_path, tiny.override("qwen3_moe"), *stated)
    assert metrics["train/teacher_kl"] == pytest.approx(0, abs=1e-12)
    assert metrics["train/grad_norm"] < 1e-12


LAYOUTS = {  # the student's, and the teacher's
    "tp-ep": (Layout(2, tp=2, ep=2), Layout(2, pp=2)),
    "pp": (Layout(2, pp=2), Layout(2, tp=2, ep=2)),
    "cp": (Layout(2, cp=2), Layout(2, ep=2)),
    "ep": (Layout(2, ep=2), Layout(2, cp=2)),
    "all": (Layout(8, tp=2, cp=2, pp=2, ep=2), Layout(8, tp=2, pp=2, ep=4)),
}


@pytest.mark.rotating(core=["tp-ep"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_distillation_gives_one_ranks_numbers(rig, name):
    stated = [*top_k("random:qwen3_moe", zero_outside_topk=True), *MOE_TEACHER]
    stated.append("policy.train_global_batch_size=6")
    of_student, of_teacher = LAYOUTS[name]
    run = rig.trace(*stated, *in_layout(TEACHER_CFG, of_teacher), layout=of_student)
    assert (found := difference(rig.reference(*stated), run)).agrees, str(found)
    assert prob_error(run.metrics) < 1.001


@pytest.mark.rotating
@pytest.mark.parametrize("name", ["tp-ep", "pp", "cp", "ep"])
def test_opd_gives_one_ranks_numbers(rig, name):
    stated = opd(sums="random:mixtral", words="random:deepseek_v3")
    stated.append("policy.router_replay.enabled=true")  # the routes suit neither teacher
    of_student, of_teacher = LAYOUTS[name]
    own = in_layout(f"{PLACEMENT}.teacher_overrides.sums", of_teacher)
    run = rig.trace(*stated, *own, layout=of_student)
    assert (found := difference(rig.reference(*stated), run)).agrees, str(found)


@pytest.mark.rotating
@pytest.mark.parametrize("kind", ["top-k", "opd"])
def test_a_teacher_on_ranks_of_its_own_gives_the_same_numbers(rig, kind):
    stated, own = top_k("random:llama"), in_layout(TEACHER_CFG, TP2)
    own.append("teacher.resources.gpus_per_node=2")
    if kind == "opd":
        stated, own = opd(sums="random:llama"), in_layout(f"{PLACEMENT}.default_teacher_cfg", TP2)
        own += [f"{PLACEMENT}.enabled=true", f"{PLACEMENT}.default_teacher_cfg.gpus_per_node=2"]
    run = rig.trace(*stated, *own, "cluster.gpus_per_node=3")
    assert (found := difference(rig.reference(*stated), run)).agrees, str(found)


@pytest.mark.rotating(core=["top-k"])
@pytest.mark.parametrize("kind", ["top-k", "opd"])
def test_no_rank_holds_the_logits_twice_or_the_whole_vocabulary(rig, tmp_path, kind):
    # opd's softmax splits its rows into blocks only once the logits take megabytes.
    vocabulary, tokens = 2003 if kind == "top-k" else 64003, 4 * 40
    stated = opd(sums="random:llama")
    stated += [*in_layout(f"{PLACEMENT}.default_teacher_cfg", TP2), "grpo.num_prompts_per_step=1"]
    stated += ["grpo.num_generations_per_prompt=4"]
    if kind == "top-k":
        stated = [*top_k("random:llama", zero_outside_topk=True), *in_layout(TEACHER_CFG, TP2)]
        stated += [f"teacher.hf_config_overrides.vocab_size={vocabulary}"]
        stated += ["distillation.num_prompts_per_step=1", "policy.generation.top_p=0.9"]
    stated += [
        "policy.model_name=random:llama",
        f"policy.hf_config_overrides.vocab_size={vocabulary}",
        "policy.generation={temperature: 0.7, max_new_tokens: 40, ignore_eos: true}",
        "policy.max_total_sequence_length=200",
        "policy.sequence_packing.train_mb_tokens=200",
    ]
    cluster = WatchingLogits(rig.cluster, width=vocabulary // 2 + 1)
    first_step(rig, tmp_path, *stated, layout=TP2, cluster=cluster)
    assert len(cluster.seen) >= 4
    for most_rows, longest_side in cluster.seen:
        assert tokens <= most_rows < 1.25 * tokens
        assert longest_side < vocabulary


@pytest.mark.rotating(core=["ahead"])
@pytest.mark.parametrize("name", ["ahead", "lora", "engine apart"])
def test_a_run_resumes_exactly_and_in_another_layout(rig, tmp_path, name):
    stated = [*top_k("random:llama"), *(LORA if name == "lora" else [])]
    if name != "lora":
        stated.append("distillation.async_distillation.enabled=true")

    def train(folder, steps, layout=ONE):
        more = apart(1, layout) if name == "engine apart" else []
        run = Run(rig, tmp_path / folder, *stated, f"distillation.max_num_steps={steps}", *more)
        return run.train(layout=layout)

    whole = train("whole", 3)
    ages = [step.get("train/trajectory_age_max") for step in whole.metrics()]
    assert ages == ([None] * 3 if name == "lora" else [0, 1, 1])
    train("parts", 1)
    assert train("parts", 2).metrics() == whole.metrics()[:2]
    assert_close(train("parts", 3, Layout(2, cp=2)).tensors(3), whole.tensors(3), atol=1e-4)


@pytest.mark.rotating(core=["top-k"])
@pytest.mark.parametrize("kind", ["top-k", "opd"])
def test_a_rehearsal_shrinks_the_teachers_and_keeps_their_layouts(rig, caplog, kind):
    caplog.set_level("INFO")
    large, layout = "Qwen/Qwen3-30B-A3B", Layout(4, tp=4, ep=4)
    stated = [*top_k(large, 64), *in_layout(TEACHER_CFG, layout)]
    stated += ["teacher.resources.gpus_per_node=4", "cluster.gpus_per_node=5"]
    if kind == "opd":
        stated = opd(sums=large, words="Qwen/Qwen3-32B")
        stated += [*in_layout(f"{PLACEMENT}.teacher_overrides.sums", layout)]
        stated += ["cluster.gpus_per_node=4"]
    stated += ["policy.model_name=Qwen/Qwen3-1.7B", *cfg(expert_model_parallel_size=1)]
    resolved = ResolvedConfig.of(read_recipe("quickstart", stated))
    assert Rehearsal(resolved, rig.device, rig.cluster).run(covering_layouts(resolved), False)
    assert "teacher is a tiny qwen3_moe, as 2 ranks (TP2 EP2)" in caplog.text
