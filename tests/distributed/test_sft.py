"""Supervised training, and GRPO from what it or PEFT has saved."""

import copy
import json

import huggingface_hub
import numpy as np
import pytest
import torch

from nemo_rl_moe import api
from nemo_rl_moe.config.loading import read_recipe
from nemo_rl_moe.rehearse.compare import assemble, difference, trace
from nemo_rl_moe.rehearse.run import Rehearsal
from nemo_rl_moe.report.runs import read_run
from nemo_rl_moe.spec.layout import Layout
from nemo_rl_moe.spec.resolved import ResolvedConfig
from tests.distributed.test_parity import LONG, assert_matches
from tests.support.chats import on_rows
from tests.support.commands import run
from tests.support.rig import ONE, cfg, laid_out

CHATS = [["12=", "345", "6=", "7"], ["9=", "1"], ["4444=", "08", "1=", "2", "3=", "4567"]]


def rows(folder):
    def row(texts):
        roles = ["user", "assistant"] * 3
        return {"messages": [{"role": r, "content": t} for r, t in zip(roles, texts, strict=False)]}

    validation = f"data.validation.data_path={folder / 'rows.jsonl'}"
    return [*on_rows(folder, map(row, CHATS)), validation]


def stated(rig, tiny, folder, *more, layout=ONE):
    return [
        tiny.override("qwen3_moe"),
        *rows(folder),
        *laid_out(layout),
        *cfg(freeze_moe_router=False),
        f"cluster.device={rig.device}",
        "policy.train_global_batch_size=3",
        "policy.max_total_sequence_length=24",
        "policy.sequence_packing.train_mb_tokens=24",
        "sft={max_num_steps: 3, val_period: 1}",
        *more,
    ]


def sft_trace(rig, *arguments, layout=ONE):
    if layout.ranks > rig.ranks:
        pytest.skip(f"needs {layout.ranks} ranks")
    overrides = stated(rig, *arguments, "checkpointing=null", layout=layout)
    return trace(read_recipe("quickstart-sft", overrides), rig.cluster)


def hf_loss(model):
    """Transformers' own loss, with labels on the assistant's tokens and on the final EOS."""
    total, counts = 0, [sum(map(len, texts[1::2])) + 1 for texts in CHATS]
    for texts, count in zip(CHATS, counts, strict=True):
        tokens = [*("0123456789=".index(c) for text in texts for c in text), 11]
        has_loss = [*(turn % 2 == 1 for turn, text in enumerate(texts) for _ in text), True]
        ids = torch.tensor([tokens])
        total += count * model(ids, labels=ids.where(torch.tensor(has_loss), -100)).loss
    return total / sum(counts)


def test_its_loss_and_gradients_are_transformers(rig, tiny, tmp_path):
    model = copy.deepcopy(tiny.model("qwen3_moe"))
    model.zero_grad()
    (expected := hf_loss(model)).backward()
    found = sft_trace(rig, tiny, tmp_path)
    first, second, _ = found.metrics
    assert first["train/loss"] == pytest.approx(expected.item(), abs=1e-5)
    assert first["validation_at_start/loss"] == pytest.approx(expected.item(), abs=1e-5)
    assert first["validation/loss"] == pytest.approx(second["train/loss"], abs=1e-5)
    gradients = assemble(found.gradients[0])
    for name, weight in model.named_parameters():
        if ".experts." not in name:
            np.testing.assert_allclose(gradients[name], weight.grad, atol=1e-5, err_msg=name)


@pytest.mark.rotating(core=["4 ranks (DP2 PP2 EP2)"])
@pytest.mark.parametrize("layout", [Layout(4, pp=2, ep=2), Layout(4, tp=2, cp=2)], ids=str)
def test_a_layout_gives_one_ranks_supervised_numbers(rig, tiny, tmp_path, layout):
    one, other = (sft_trace(rig, tiny, tmp_path, layout=each) for each in (ONE, layout))
    assert (found := difference(one, other)).agrees, str(found)
    for a, b in zip(one.metrics, other.metrics, strict=True):
        assert b["validation/loss"] == pytest.approx(a["validation/loss"], abs=1e-4)


@pytest.mark.rotating
def test_it_can_be_rehearsed(rig):
    resolved = ResolvedConfig.of(read_recipe("quickstart-sft", ["policy.precision=bfloat16"]))
    assert Rehearsal(resolved, rig.device, rig.cluster).run([Layout(2, ep=2)], verbose=True)


@pytest.fixture
def assets(tmp_path, monkeypatch):
    real = huggingface_hub.cached_assets_path
    monkeypatch.setattr(
        huggingface_hub, "cached_assets_path", lambda *names: real(*names, assets_dir=tmp_path)
    )


def test_it_resumes_and_grpo_starts_from_its_checkpoint(
    rig, tiny, tmp_path, shared_cluster, assets
):
    from transformers import AutoModelForCausalLM

    whole, parted = (
        stated(rig, tiny, tmp_path, f"logger.log_dir={tmp_path / name}") for name in "ab"
    )
    expected = api.sft("quickstart-sft", whole, quiet=True)
    api.sft("quickstart-sft", parted, quiet=True, callbacks=[api.Step.stop])
    run("train", "quickstart-sft", *parted)
    steps = list(map(json.loads, (tmp_path / "b/metrics.jsonl").read_text().splitlines()))
    assert [step["train/loss"] for step in steps] == [step["train/loss"] for step in expected]
    from nemo_rl_moe.report.page import page  # tests/gpu imports this file without matplotlib

    assert "Validation loss" in (text := page([read_run(tmp_path / "b")]))
    assert "Reward" not in text.partition("<h2>Samples")[0]

    run("export", tmp_path / "b/checkpoints", tmp_path / "exported")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "exported")
    assert hf_loss(model).item() == pytest.approx(steps[-1]["validation/loss"], abs=1e-5)
    start = f"policy.model_name={tmp_path / 'b/checkpoints'}"
    run("check", "quickstart", start)
    assert_matches(rig.policy(start, *LONG), model)
    first, second, _ = rig.trace(start, "loss_fn.entropy_coeff=0.1").metrics
    assert first["train/kl"] == pytest.approx(0, abs=1e-9) and second["train/kl"] > 1e-6


def test_grpo_starts_from_a_peft_adapter(rig, tiny, tmp_path, assets):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    lora = LoraConfig(r=2, target_modules=["q_proj", "v_proj", "o_proj"], init_lora_weights=False)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(tiny.folder("qwen3_moe")), lora)
    model.save_pretrained(tmp_path / "adapter")
    start = f"policy.model_name={tmp_path / 'adapter'}"
    run("check", "quickstart", start)
    assert_matches(rig.policy(start, *LONG), model)
