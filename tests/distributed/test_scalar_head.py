"""A scalar head gives Transformers' scores and gradients, in every family and layout."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForSequenceClassification

from nemo_rl_moe.algorithms.loss import head_values
from nemo_rl_moe.checkpoint.base import seeded_normal
from nemo_rl_moe.models.tensors import SCORE
from nemo_rl_moe.planner.case import Case
from nemo_rl_moe.planner.parameters import model_counts
from nemo_rl_moe.spec.layout import Layout
from nemo_rl_moe.spec.resolved import ResolvedConfig
from nemo_rl_moe.trainer.scoring import score
from nemo_rl_moe.types import Episode, Sampling, TrainGroup
from tests.support.commands import run
from tests.support.rig import ONE, cfg, findings
from tests.support.tiny_models import CONFIGS

PAIRS = [([5, 6, 7], [1, 2, 3, 4], [9, 8]), ([8], [3], [4, 4, 2, 1, 7]), ([4, 3], [2, 7], [5, 1])]
AS_RM = ["grpo=null", "loss_fn=null", "rm.max_num_steps=3", "data.default=null"]


def groups():
    def scored(tokens):
        return Episode.scored_at_its_end(np.array(tokens, np.int32))

    return [
        TrainGroup(np.array(prompt, np.int32), list(map(scored, pair)), [1.0, 1.0], True)
        for prompt, *pair in PAIRS
    ]


def scores_of(policy):
    found = score(policy.workers, groups(), head_values, Sampling())
    return np.array([[column[-1] for column in pair] for pair in found])


def expected_scores(backbone, head):
    hidden = [
        [backbone(torch.tensor([prompt + own])).last_hidden_state[0, -1] for own in pair]
        for prompt, *pair in PAIRS
    ]
    return torch.stack(list(map(torch.stack, hidden))) @ head[0]


@pytest.mark.rotating(core=["granitemoe"])
@pytest.mark.parametrize("name", CONFIGS)
def test_a_head_drawn_for_a_causal_model_reads_its_hidden_states(rig, tiny, name):
    model, policy = tiny.model(name), rig.policy(tiny.override(name), *AS_RM)
    shape = 1, model.config.hidden_size
    head = seeded_normal(policy.spec.algorithm.seed, SCORE, shape, policy.spec.model.init_std)
    expected = expected_scores(model.base_model, head).detach()
    np.testing.assert_allclose(scores_of(policy), expected, atol=2e-5)


@pytest.mark.rotating(core=["tp-pp"])
@pytest.mark.parametrize(
    ("layout", "switches"),
    [
        (ONE, []),
        (Layout(4, tp=2, pp=2), []),
        (Layout(4, tp=2), cfg(sequence_parallel=False)),
        (Layout(4, cp=2), ["policy.logprob_chunk_size=1"]),
    ],
    ids=["one", "tp-pp", "dp-tp", "dp-cp"],
)
def test_a_classifiers_scores_and_gradients(rig, tiny, layout, switches):
    model = AutoModelForSequenceClassification.from_pretrained(tiny.classifier("qwen2"))  # tied
    expected = expected_scores(model.model, model.score.weight)
    loss = -F.logsigmoid(expected[:, 0] - expected[:, 1]).mean()
    loss.backward()

    policy = rig.policy(
        f"policy.model_name={tiny.classifier('qwen2')}", *AS_RM, *switches, layout=layout
    )
    np.testing.assert_allclose(scores_of(policy), expected.detach(), atol=2e-5)
    metrics, gradients = policy.train(groups())
    assert metrics["loss"] == pytest.approx(loss.item(), abs=1e-5)
    norm = torch.cat([weight.grad.flatten() for weight in model.parameters()]).norm()
    assert metrics["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
    assert gradients.keys() == dict(model.named_parameters()).keys()
    for name, weight in model.named_parameters():
        np.testing.assert_allclose(gradients[name], weight.grad, atol=2e-5, err_msg=name)


@pytest.mark.parametrize("lora", [False, True])
def test_the_head_trains_whole_and_plan_counts_it(rig, tiny, lora):
    stated = [f"policy.model_name={tiny.classifier('qwen2')}", *AS_RM, *cfg(peft__enabled=lora)]
    policy = rig.policy(*stated)
    _, gradients = policy.train(groups())
    assert np.abs(gradients[SCORE]).max() > 0
    (built,) = policy.workers.describe()
    counts = model_counts(Case.of(ResolvedConfig.of(rig.recipe(*stated))))
    assert (counts.held, counts.trained) == (built.parameters, built.trainable)


def test_a_classifier_is_refused_where_a_vocabulary_head_is_needed(tiny):
    (finding,) = findings("quickstart", f"policy.model_name={tiny.classifier('qwen2')}")
    assert "it is a sequence classifier, which has no head over the vocabulary" in finding.message


def test_a_classifier_with_several_outputs_is_refused(tiny, tmp_path):
    folder = tmp_path / "two-labels"
    model = AutoModelForSequenceClassification.from_pretrained(tiny.folder("llama"), num_labels=2)
    model.save_pretrained(folder)
    stated = [f"policy.model_name={folder}", "policy.tokenizer.name=random:digits"]
    stated += [*cfg(expert_model_parallel_size=1), f"logger.log_dir={tmp_path / 'logs'}"]
    said = run("train", "quickstart-rm", *stated, status=2).stderr
    assert "has 2 outputs, and a reward model or a critic has one" in said
