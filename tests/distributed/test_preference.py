"""DPO and a reward model's training: TRL's numbers, in every layout, across a resume."""

import json
import math

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from nemo_rl_moe import api
from nemo_rl_moe.config.loading import read_recipe
from nemo_rl_moe.rehearse.compare import assemble, difference, trace
from nemo_rl_moe.rehearse.run import Rehearsal
from nemo_rl_moe.report.runs import read_run
from nemo_rl_moe.spec.layout import Layout
from nemo_rl_moe.spec.resolved import ResolvedConfig
from tests.support.chats import on_rows
from tests.support.commands import run
from tests.support.rig import ONE, cfg, laid_out
from tests.support.runs import stored_tensors
from tests.support.tiny_models import CONFIGS

PAIRS = [
    {"prompt": "12=", "chosen": "345", "rejected": "3067894"},
    {"prompt": "9=", "chosen": "1", "rejected": "17"},
    {"prompt": "4444081=", "chosen": "23456", "rejected": "8"},
]
LR = 0.02
SGD = cfg(
    optimizer__optimizer="sgd",
    optimizer__use_distributed_optimizer=False,
    optimizer__lr=LR,
    optimizer__sgd_momentum=0,
    optimizer__weight_decay=0,
    optimizer__clip_grad=0,
)
LORA = cfg(peft__enabled=True, peft__dim=4)
BOTH = pytest.mark.parametrize("section", ["dpo", "rm"])


class Training:
    """Three steps of one algorithm on `PAIRS`, which also validate."""

    def __init__(self, rig, folder, section, model):
        self.rig, self.name = rig, f"quickstart-{section}"
        self.common = [
            f"policy.model_name={model}",
            *on_rows(folder, PAIRS),
            f"data.validation.data_path={folder / 'rows.jsonl'}",
            *cfg(freeze_moe_router=False),
            f"cluster.device={rig.device}",
            "policy.train_global_batch_size=3",
            "policy.max_total_sequence_length=16",
            "policy.sequence_packing.train_mb_tokens=16",
            f"{section}={{max_num_steps: 3, val_period: 1}}",
        ]

    def stated(self, *more, layout=ONE):
        if layout.ranks > self.rig.ranks:
            pytest.skip(f"needs {layout.ranks} ranks")
        return [*self.common, *laid_out(layout), *more]

    def recipe(self, *more, layout=ONE):
        return read_recipe(self.name, self.stated(*more, layout=layout))

    def trace(self, *more, layout=ONE):
        return trace(self.recipe(*more, "checkpointing=null", layout=layout), self.rig.cluster)

    def train(self, folder, *more, layout=ONE, **how):
        stated = self.stated(*more, f"logger.log_dir={folder}", layout=layout)
        return api.train(self.name, stated, quiet=True, **how)


def assert_trains_as(trainer, found):
    """Take our run's steps with TRL's own batches and loss, and compare each step."""
    model, (batch,) = trainer.model, trainer.get_train_dataloader()
    optimizer = torch.optim.SGD(model.parameters(), LR)
    for metrics, shards in zip(found.metrics, found.gradients, strict=True):
        optimizer.zero_grad()
        (loss := trainer.compute_loss(model, dict(batch))).backward()
        assert metrics["train/loss"] == pytest.approx(loss.item(), abs=1e-5)
        gradients = assemble(shards)
        for name, weight in model.named_parameters():
            if ".experts." not in name:  # they are stacked there; the next step's loss shows them
                np.testing.assert_allclose(gradients[name], weight.grad, atol=2e-5, err_msg=name)
        optimizer.step()
    assert found.metrics[-1]["train/loss"] < found.metrics[0]["train/loss"] - 0.02


def for_trl(folder, **more):
    from datasets import Dataset

    common = {
        "use_cpu": True,
        "bf16": False,
        "activation_checkpointing": False,
        "report_to": "none",
    }
    settings = {"output_dir": folder, "per_device_train_batch_size": 3, **common, **more}
    return settings, Dataset.from_list(PAIRS)


@pytest.mark.rotating(core=["sigmoid"])
@pytest.mark.parametrize("kind", ["sigmoid", "sigmoid_norm"])
def test_dpo_starts_at_ln_2_and_trains_as_trl_does(rig, tiny, tmp_path, kind):
    import trl

    folder = tiny.folder("qwen3_moe")
    averaged = f"dpo.preference_average_log_probs={kind == 'sigmoid_norm'}"
    found = Training(rig, tmp_path, "dpo", folder).trace(*SGD, averaged)
    first, second, _ = found.metrics
    assert first["train/loss"] == pytest.approx(math.log(2), abs=1e-7)
    assert first["validation_at_start/loss"] == pytest.approx(math.log(2), abs=1e-7)
    assert first["validation/loss"] == pytest.approx(second["train/loss"], abs=1e-6)

    settings, rows = for_trl(tmp_path, beta=0.5, loss_type=[kind], router_aux_loss_coef=0.0)
    model, reference = (AutoModelForCausalLM.from_pretrained(folder) for _ in range(2))
    trainer = trl.DPOTrainer(model, reference, trl.DPOConfig(**settings), train_dataset=rows)
    assert_trains_as(trainer, found)


@pytest.mark.rotating
def test_a_reward_model_trains_as_trl_does(rig, tiny, tmp_path):
    import trl

    folder = tiny.classifier("qwen3_moe")
    found = Training(rig, tmp_path, "rm", folder).trace(*SGD)
    settings, rows = for_trl(tmp_path)
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    assert_trains_as(
        trl.RewardTrainer(model, trl.RewardConfig(**settings), train_dataset=rows), found
    )


UNPACKED = ["policy.sequence_packing.enabled=false", "policy.train_micro_batch_size=1"]
LAYOUTS = {
    "pp-ep": (Layout(4, pp=2, ep=2), []),
    "tp-cp": (Layout(4, tp=2, cp=2), []),
    "more-ranks-than-pairs": (Layout(4, ep=2), ["policy.share_prompts=false", *UNPACKED]),
}


@pytest.mark.rotating(core=["dpo-pp-ep", "rm-tp-cp"])
@pytest.mark.parametrize("case", LAYOUTS)
@BOTH
def test_a_layout_gives_one_ranks_preference_numbers(rig, tiny, tmp_path, section, case):
    training, (layout, switches) = (
        Training(rig, tmp_path, section, tiny.folder("granitemoe")),
        LAYOUTS[case],
    )
    more = ["dpo.sft_loss_weight=0.1"] if section == "dpo" else []
    one, other = training.trace(*more), training.trace(*more, *switches, layout=layout)
    assert (found := difference(one, other)).agrees, str(found)
    for a, b in zip(one.metrics, other.metrics, strict=True):
        for name in ("train/rewards_chosen_mean", "validation/rewards_rejected_mean"):
            assert b[name] == pytest.approx(a[name], abs=1e-3)


@pytest.mark.rotating
@pytest.mark.parametrize("lora", [[], LORA], ids=["whole", "lora"])
@BOTH
def test_a_run_resumes_exactly_and_in_another_layout(
    rig, tiny, tmp_path, shared_cluster, section, lora
):
    training = Training(rig, tmp_path, section, tiny.folder("granitemoe"))
    expected = training.train(tmp_path / "whole", *lora)
    for name, layout in {"same": ONE, "other": Layout(4, tp=2, pp=2, ep=2)}.items():
        training.train(tmp_path / name, *lora, callbacks=[api.Step.stop])
        found = training.train(tmp_path / name, *lora, layout=layout)
        losses = [[step["validation/loss"] for step in steps] for steps in (found, expected[1:])]
        np.testing.assert_allclose(*losses, atol=0 if layout == ONE else 1e-4, rtol=0)
    tensors = (stored_tensors(tmp_path / name / "checkpoints/step_3") for name in ("whole", "same"))
    np.testing.assert_equal(*tensors)


def scores_by_transformers(folder):
    """The chosen and the rejected texts' scores, from one padded batch."""
    model = AutoModelForSequenceClassification.from_pretrained(folder, trust_remote_code=True)
    sides = "chosen", "rejected"
    texts = [f"{pair['prompt']}{pair[side]}<eos>" for side in sides for pair in PAIRS]
    batch = AutoTokenizer.from_pretrained(folder)(texts, padding=True, return_tensors="pt")
    return model(batch["input_ids"], batch["attention_mask"]).logits.view(2, -1).detach()


@pytest.mark.rotating(core=["granitemoe"])
@pytest.mark.parametrize("name", CONFIGS)
def test_transformers_gives_an_exported_reward_model_our_scores(
    rig, tiny, tmp_path, shared_cluster, monkeypatch, name
):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    lora = LORA if len(name) % 2 else []
    training = Training(rig, tmp_path, "rm", tiny.folder(name))
    (step,) = training.train(tmp_path, *lora, "rm.max_num_steps=1")
    run("export", tmp_path / "checkpoints", tmp_path / "exported")
    chosen, rejected = scores_by_transformers(tmp_path / "exported")
    expected = {
        "rewards_chosen_mean": chosen.mean(),
        "rewards_rejected_mean": rejected.mean(),
        "loss": -torch.nn.functional.logsigmoid(chosen - rejected).mean(),
    }
    for metric, value in expected.items():
        assert step[f"validation/{metric}"] == pytest.approx(value.item(), abs=2e-5)
    refused = run("export", tmp_path / "checkpoints", tmp_path / "adapter", "--adapter", status=2)
    assert ("Export it merged" if lora else "needs a LoRA checkpoint") in refused.output


@pytest.mark.rotating
def test_sources_are_validated_apart_and_nemo_rls_metric_ranks_checkpoints(
    rig, tiny, tmp_path, shared_cluster
):
    flipped = [pair | {"chosen": pair["rejected"], "rejected": pair["chosen"]} for pair in PAIRS]
    (tmp_path / "flipped.json").write_text(json.dumps(flipped[:2]))
    listed = [{"data_path": str(tmp_path / name)} for name in ("rows.jsonl", "flipped.json")]
    keeping = (
        "checkpointing={save_period: 1, keep_top_k: 1, metric_name: 'val:validation-flipped_loss'}"
    )
    training = Training(rig, tmp_path, "dpo", tiny.folder("qwen3_moe"))
    *_, last = training.train(tmp_path, f"data.validation={json.dumps(listed)}", keeping)
    assert (last["validation/accuracy/rows"], last["validation/accuracy/flipped"]) == (1, 0)
    assert last["validation/accuracy"] == pytest.approx(3 / 5)
    assert sorted(each.name for each in tmp_path.glob("checkpoints/step_*")) == ["step_1", "step_3"]

    from nemo_rl_moe.report.page import page  # tests/gpu imports this file without matplotlib

    assert "Validation accuracy: flipped" in (text := page([read_run(tmp_path)]))
    assert "Reward of the chosen answer" in text


@pytest.mark.rotating
@BOTH
def test_it_can_be_rehearsed(rig, section):
    recipe = read_recipe(f"quickstart-{section}", ["policy.precision=bfloat16", *LORA])
    rehearsal = Rehearsal(ResolvedConfig.of(recipe), rig.device, rig.cluster)
    assert rehearsal.run([Layout(2, ep=2)], verbose=True)
