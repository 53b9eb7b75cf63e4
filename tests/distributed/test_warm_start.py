"""Runs that start from a checkpoint or an adapter, and what they export. All in this process."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig
from peft.tuners.lora import Linear
from transformers import AutoModelForCausalLM, AutoTokenizer

from nemo_rl_moe.checkpoint.manifest import Manifest
from nemo_rl_moe.cluster.in_process import driver_environment, open_in_process
from nemo_rl_moe.config.loading import read_recipe
from nemo_rl_moe.errors import InputError
from nemo_rl_moe.models.families import families
from nemo_rl_moe.trainer.chat_setup import open_chat_format
from nemo_rl_moe.trainer.evaluation import evaluate
from nemo_rl_moe.trainer.launch import launch
from nemo_rl_moe.trainer.prepare import prepare
from tests.distributed.test_export import COMPLETION, PROMPT, assert_gives, export, load
from tests.support.adapters import adapted
from tests.support.rig import ONE, SMALL, Policy, cfg, train_group
from tests.support.runs import assert_close, stored_tensors
from tests.support.tiny_models import CONFIGS, hf_logprobs

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

HERE = [
    *ONE.overrides(),
    "cluster.in_process=true",
    "checkpointing.enabled=true",
    "checkpointing.save_period=1",
    *cfg(scheduler=None),
]
LORA = cfg(peft__enabled=True, peft__dim=2, optimizer__lr=0.01)
BFLOAT16 = "policy.precision=bfloat16"
ATTENTION = LoraConfig(r=2, target_modules=["q_proj", "v_proj"])


@pytest.fixture(autouse=True)
def assets(tmp_path, monkeypatch):
    """The assets cache. Tests run in `tmp_path`."""
    real, folder = huggingface_hub.cached_assets_path, tmp_path / "assets"
    monkeypatch.setattr(
        huggingface_hub, "cached_assets_path", lambda *names: real(*names, assets_dir=folder)
    )
    monkeypatch.chdir(tmp_path)
    return folder


def sft(model, *more, steps=1, folder="sft"):
    stated = [f"sft={{max_num_steps: {steps}, val_period: 0}}", "policy.train_global_batch_size=8"]
    stated += [f"policy.model_name={model}", f"logger.log_dir={folder}", *more]
    launch(read_recipe("quickstart-sft", [*HERE, *stated]), quiet=True)
    return f"{folder}/checkpoints"


def grpo_recipe(model, *more, steps=1, folder="rl"):
    stated = [f"policy.model_name={model}", f"logger.log_dir={folder}"]
    stated += [f"grpo.max_num_steps={steps}", "loss_fn.entropy_coeff=0.1", *more]
    return read_recipe("quickstart", [*SMALL, *HERE, *stated])


def grpo(model, *more, **options):
    """Train, and return the log-probabilities of the policy that the rank then holds."""
    recipe = grpo_recipe(model, *more, **options)
    with driver_environment(recipe.settings):
        spec = prepare(recipe).spec
        with open_in_process("cpu") as cluster:
            launch(recipe, cluster, quiet=True)
            return Policy(cluster, spec).logprobs(train_group(PROMPT, [COMPLETION]))


def in_bfloat16(tiny, name="llama"):
    """A base as they are published."""
    shutil.copytree(tiny.folder(name), "base")
    AutoModelForCausalLM.from_pretrained("base", dtype="bfloat16").save_pretrained("base")
    return "base"


def share_lost(found, exact, base):
    error, change = (
        torch.stack([(exact[name] - other[name].float()).norm() for name in exact]).norm()
        for other in (found, base)
    )
    return float(error / change)


def said(text):
    return " ".join(text.split())


EVERY_FAMILY = [*CONFIGS, "random:kimi_k2", "random:kimi_k25"]


def test_the_walk_has_every_family():
    kinds = {config["model_type"].removesuffix("_text") for config in CONFIGS.values()}
    assert kinds | {"kimi_k2", "kimi_k25"} == set(families())


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name == "nemotron_h" else pytest.mark.slow)
        for name in EVERY_FAMILY
    ],
)
def test_sft_then_lora_grpo_then_transformers_and_peft(tiny, name):
    start = sft(tiny.folder(name) if name in CONFIGS else name)
    expected = grpo(start, *LORA)
    export(start, "start")
    before = hf_logprobs(load("start"), PROMPT, COMPLETION).detach().numpy()
    assert np.abs(before - expected).max() > 0.01
    export("rl/checkpoints", "merged")
    assert_gives(load("merged"), expected)

    checkpoints = "rl/checkpoints"
    if any(".experts." in key for key in load("merged").state_dict()):
        refusal = said(export(checkpoints, "adapter", "--adapter", status=2))
        assert "Export it merged" in refusal
        expected = grpo(start, *LORA, refusal.split("'")[-2], folder="as-advised")
        checkpoints = "as-advised/checkpoints"
    export(checkpoints, "adapter", "--adapter")
    assert_gives(AutoPeftModelForCausalLM.from_pretrained("adapter"), expected)
    again = grpo("adapter", *cfg(optimizer__lr=1e-12), folder="again")
    np.testing.assert_allclose(again, expected, atol=1e-4, rtol=0)


def test_an_adapter_names_its_base_so_that_it_loads_from_any_directory(tiny, monkeypatch):
    shutil.copytree(tiny.folder("llama"), "base")
    expected = grpo("base", *LORA)
    export("rl/checkpoints", "first", "--adapter")
    monkeypatch.chdir("rl")
    assert_gives(AutoPeftModelForCausalLM.from_pretrained("../first"), expected)
    Path("../base").rename("../moved")
    assert "--base" in export("checkpoints", "second", "--adapter", status=2)
    export("checkpoints", "second", "--adapter", "--base", "../moved")
    monkeypatch.chdir("..")
    assert_gives(AutoPeftModelForCausalLM.from_pretrained("rl/second"), expected)


@pytest.mark.slow
def test_an_adapter_on_an_exported_sft_checkpoint_needs_no_copy_of_it(tiny):
    expected = grpo(sft(tiny.folder("llama")), *LORA)
    export("sft/checkpoints", "tuned")
    export("rl/checkpoints", "adapter", "--adapter", "--base", "tuned")
    assert not Path("adapter/base").exists()
    assert_gives(AutoPeftModelForCausalLM.from_pretrained("adapter"), expected)


@pytest.mark.slow
def test_an_adapter_brings_a_base_whose_type_transformers_lacks(tiny):
    config = shutil.copytree(tiny.folder("deepseek_v3"), Path("kimi")) / "config.json"
    config.write_text(config.read_text().replace('"deepseek_v3"', '"kimi_k2"'))
    expected = grpo("kimi", *LORA, *cfg(peft__target_modules=["linear_proj"]))
    export("rl/checkpoints", "adapter", "--adapter")
    assert_gives(AutoPeftModelForCausalLM.from_pretrained("adapter"), expected)


def test_a_merge_is_float32_only_where_bfloat16_would_lose_the_change(tiny):
    base = in_bfloat16(tiny)
    for folder, lr in ("small", 1e-5), ("large", 0.2):
        grpo(base, *LORA, BFLOAT16, *cfg(optimizer__lr=lr), folder=folder)
    assert "float32" not in export("large/checkpoints", "large/out")
    assert load("large/out").dtype == torch.bfloat16

    chosen = export("small/checkpoints", "default")
    warned = export("small/checkpoints", "rounded", "--dtype", "bfloat16")
    export("small/checkpoints", "adapter", "--adapter", "--dtype", "float32")
    by_peft = AutoPeftModelForCausalLM.from_pretrained("adapter", dtype="float32")
    exact, before = by_peft.merge_and_unload().state_dict(), load(base).state_dict()
    assert load("default").dtype == torch.float32
    assert share_lost(load("default").state_dict(), exact, before) < 1e-3
    assert (lost := share_lost(load("rounded").state_dict(), exact, before)) > 0.3
    assert f"float32, because rounding to bfloat16 loses {lost:.0%}" in said(chosen)
    assert f"warning: rounding to bfloat16 loses {lost:.0%}" in said(warned)

    for number, start in enumerate(["small/checkpoints", "default"]):
        grpo(start, BFLOAT16, *cfg(optimizer__lr=1e-12), folder=f"next-{number}")
        export(f"next-{number}/checkpoints", f"out-{number}")
        assert share_lost(load(f"out-{number}").state_dict(), exact, before) < 1e-3


@pytest.mark.parametrize("lora", [[], LORA], ids=["whole", "lora"])
def test_a_bfloat16_run_keeps_the_adapter_that_it_started_from(tiny, assets, lora):
    base = in_bfloat16(tiny)
    exact = adapted(base, ATTENTION, "adapter", deviation=3e-4).merge_and_unload().state_dict()
    before = load(base).state_dict()
    assert share_lost({name: each.bfloat16() for name, each in exact.items()}, exact, before) > 0.3
    grpo("adapter", *lora, BFLOAT16, *cfg(optimizer__lr=1e-12))
    shutil.rmtree(assets)
    export("rl/checkpoints", "out")
    assert share_lost(load("out").state_dict(), exact, before) < 1e-3
    if not lora:
        shutil.rmtree(assets)
        shutil.rmtree("adapter")
        assert "the bfloat16 weights that trained" in said(export("rl/checkpoints", "alone"))
        master = stored_tensors(Path("rl/checkpoints/step_1"))["weight/lm_head.weight"]
        assert torch.equal(load("alone").lm_head.weight, torch.from_numpy(master).bfloat16())


def test_a_run_keeps_the_step_that_it_began_from(tiny, assets):
    start = sft(tiny.folder("llama"))
    expected = grpo(start, *LORA, steps=3, folder="unbroken")
    grpo(start, *LORA)
    record = json.loads(Path("rl/checkpoints/step_1/warm_start.json").read_text())
    assert (record["step"], record["source"]) == (1, str(Path(start, "step_1").resolve()))

    sft(tiny.folder("llama"), steps=2)
    shutil.rmtree(assets)
    grpo(start, *LORA, steps=2)
    pruned = Path(start, "step_1").rename("pruned")
    grpo(start, *LORA, steps=3)
    final = (stored_tensors(Path(name, "checkpoints/step_3")) for name in ("rl", "unbroken"))
    assert_close(*final, atol=0)

    shutil.rmtree(assets)
    with pytest.raises(InputError, match="no longer holds step 1"):
        grpo(start, *LORA, steps=4)
    assert "no longer holds step 1" in said(export("rl/checkpoints", "out", status=2))
    assert "does not hold" in said(export("rl/checkpoints", "out", "--base", start, status=2))
    export("rl/checkpoints", "moved", "--base", pruned)
    pruned.rename(Path(start, "step_1"))
    next(assets.rglob("model.safetensors")).unlink()
    export("rl/checkpoints", "out")
    for folder in "moved", "out":
        assert_gives(load(folder), expected)
    with pytest.raises(InputError, match="its base weights are other ones"):
        grpo(f"{start}/step_2", *LORA, steps=4)


@pytest.mark.slow
def test_a_copy_may_round_otherwise_when_it_is_merged_again_but_may_not_be_damaged(
    tiny, assets, monkeypatch
):
    adapted(tiny.folder("llama"), ATTENTION, "adapter")
    grpo("adapter", *LORA)
    shutil.rmtree(assets)
    delta = Linear.get_delta_weight
    monkeypatch.setattr(Linear, "get_delta_weight", lambda *given: delta(*given) * (1 + 2e-7))
    expected = grpo("adapter", *LORA, steps=2)
    first, second = (Manifest.read(Path(f"rl/checkpoints/step_{step}")) for step in (1, 2))
    assert first.base_sha256 != second.base_sha256
    export("rl/checkpoints", "out")
    assert_gives(load("out"), expected)

    weights = next(assets.rglob("model.safetensors"))
    content = weights.read_bytes()
    weights.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    assert "is damaged" in said(export("rl/checkpoints", "other", status=2))
    with pytest.raises(InputError, match="is damaged"):
        grpo("adapter", *LORA, steps=3)


@pytest.mark.slow
def test_eval_takes_the_step_that_the_checkpoints_run_began_from(tiny):
    start = sft(tiny.folder("llama"))
    grpo(start, *LORA)
    sft(tiny.folder("llama"), steps=2)
    assert evaluate(grpo_recipe(start, *LORA, folder="other"), Path("rl/checkpoints")).step == 1


def test_a_damaged_latest_step_is_never_passed_over(tiny):
    start = sft(tiny.folder("llama"), steps=2)
    Path(start, "step_2/manifest.json").unlink()
    assert f"{start}/step_1" in "".join(export(start, "out", status=2).split())
    with pytest.raises(InputError, match="step_2 is damaged"):
        prepare(grpo_recipe(start))


@pytest.mark.parametrize("holder", ["whole tokenizer", "template", "settings", "base"])
def test_an_adapters_edited_chat_template_trains(tiny, holder):
    shutil.copytree(tiny.folder("llama"), "base")
    adapted("base", ATTENTION, "adapter")
    Path("base/chat_template.jinja").write_text("0{{ messages[0].content }}")
    if holder == "whole tokenizer":
        AutoTokenizer.from_pretrained("base").save_pretrained("adapter")
    for digit in 7, 8:
        template = f"{digit}{{{{ messages[0].content }}}}"
        if holder == "settings":
            settings = json.loads(Path("base/tokenizer_config.json").read_text())
            settings["chat_template"] = template
            Path("adapter/tokenizer_config.json").write_text(json.dumps(settings))
        else:
            Path("base" if holder == "base" else "adapter", "chat_template.jinja").write_text(
                template
            )
        run = prepare(grpo_recipe("adapter", "policy.tokenizer.chat_template=default"))
        assert run.prompts.draw(1)[0].tokens[0] == digit
        run.chat_format.save(Path("saved"))
        assert AutoTokenizer.from_pretrained("saved").chat_template == template
        assert run.chat_format.source == open_chat_format(run.resolved).source == template


def test_keep_top_k_keeps_the_lowest_loss_and_deletes_nothing_by_a_metric_that_none_has(tiny):
    keep_one = "checkpointing.keep_top_k=1"
    for folder, metric in ("loss", "val:loss"), ("misspelt", "val:los"):
        stated = keep_one, f"checkpointing.metric_name={metric}", "sft.val_period=1"
        sft(tiny.folder("llama"), *stated, steps=3, folder=folder)
    steps = map(json.loads, Path("loss/metrics.jsonl").read_text().splitlines())
    first, second, third = (step["validation/loss"] for step in steps)
    assert first > second > third
    assert [path.name for path in Path("loss/checkpoints").glob("step_*")] == ["step_3"]
    assert len(list(Path("misspelt/checkpoints").glob("step_*"))) == 3
