"""The model in the files is the model that trains, and the export is the model that trained."""

import json
import random
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from nemo_rl_moe.errors import InputError
from nemo_rl_moe.models.families import families
from nemo_rl_moe.models.source import describe
from tests.distributed.test_export import COMPLETION, PROMPT, assert_gives, export, load, trained
from tests.distributed.test_layouts import LORA
from tests.support.rig import cfg, findings, train_group
from tests.support.tiny_models import CONFIGS

SCALINGS = [
    {"rope_type": "default"},
    {"rope_type": "linear", "factor": 2.0},
    {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8},
    {"rope_type": "yarn", "factor": 3.0, "beta_fast": 8.0, "truncate": False},
]
# The others have a RoPE for each kind of layer, which has one spelling.
ONE_ROPE = [name for name in CONFIGS if not name.startswith(("gemma4", "deepseek_v4"))]


def spell_rope(draw, config):
    """As Transformers 4 or 5 writes it, or with the old keys added to a new file by hand."""
    rope = dict(config.pop("rope_parameters"))
    style = draw.choice(["new", "old", "older", "scaling added", "theta added", "length outside"])
    if style in ("old", "older"):
        config["rope_theta"] = rope.pop("rope_theta")
        rope["type" if style == "older" else "rope_type"] = kind = rope.pop("rope_type")
        config["rope_scaling"] = None if kind == "default" else rope
        return
    config["rope_parameters"] = rope
    if style == "scaling added":
        config["rope_scaling"] = dict(draw.choice(SCALINGS[1:]))
    elif style == "theta added":
        config["rope_theta"] = 77.0
    elif style == "length outside":
        config["original_max_position_embeddings"] = 16


def spell_config(draw, config):
    if "rope_parameters" in config:
        spell_rope(draw, config)
    is_hybrid = "linear_num_key_heads" in config or "mamba_n_heads" in config
    if config["model_type"] == "qwen3_moe" and draw.random() < 0.5:
        config["num_experts"] = config.pop("num_local_experts")
    if draw.random() < 0.5:
        config["torch_dtype"] = config.pop("dtype")
    for name in (
        "max_position_embeddings",
        "rms_norm_eps",
        "routed_scaling_factor",
        "layer_types",
        "hidden_act",
    ):
        if draw.random() < 0.3 and not (is_hybrid and name == "layer_types"):
            config.pop(name, None)


def lay_out(draw, folder, model):
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    if draw.random() < 0.4:  # with fused experts, and a tied head written twice
        tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    if draw.random() < 0.3:
        tensors = {name: tensor.bfloat16() for name, tensor in tensors.items()}
    if draw.random() < 0.3:  # a multi-token-prediction layer, and a buffer that old versions saved
        tensors |= {
            "model.layers.9.enorm.weight": torch.ones(48),
            "model.rotary_emb.inv_freq": torch.ones(6),
        }
    files = draw.choice(
        [["model.safetensors"], [f"model-0000{n}-of-00003.safetensors" for n in (1, 2, 3)]]
    )
    places = {
        name: files[index % len(files)]
        for index, name in enumerate(draw.sample(list(tensors), len(tensors)))
    }
    for file in files:
        save_file(
            {name: tensors[name] for name in tensors if places[name] == file},
            folder / file,
            {"format": "pt"},
        )
    if len(files) == 1 and draw.random() < 0.7:  # what an earlier save left behind
        places = dict.fromkeys(tensors, "model.stale.safetensors")
        save_file(
            {name: tensor * 2 for name, tensor in tensors.items()},
            folder / "model.stale.safetensors",
        )
    if set(places.values()) != {"model.safetensors"} and draw.random() < (
        1 if len(files) > 1 else 0.5
    ):
        (folder / "model.safetensors.index.json").write_text(
            json.dumps({"metadata": {}, "weight_map": places})
        )


def draw_rope_overrides(draw, config):
    stated, rope = {}, config.rope_parameters
    if draw.random() < 0.5:
        scaling = draw.choice(SCALINGS)
        spelled = None if scaling["rope_type"] == "default" and draw.random() < 0.5 else scaling
        stated[draw.choice(["rope_scaling", "rope_parameters"])] = spelled
        outside = (
            vars(config).pop("original_max_position_embeddings", None)
            or config.max_position_embeddings
        )
        length = (
            {"original_max_position_embeddings": outside} if scaling["rope_type"] == "yarn" else {}
        )
        kept = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
        rope = length | scaling | kept
    if draw.random() < 0.3:
        rope["rope_theta"] = stated["rope_theta"] = 300.0
    config.rope_parameters = rope
    return stated


def draw_overrides(draw, config):
    """A recipe's overrides. `config` is changed to what they mean."""
    if config.model_type == "nemotron_h":  # which has no positions, and other names
        config.layer_norm_epsilon = 0.05
        return ["policy.hf_config_overrides.layer_norm_epsilon=0.05"]
    stated, backend = draw_rope_overrides(draw, config), {}
    both_ways = [
        ("rms_norm_eps", "layernorm_epsilon", 0.05),
        ("num_hidden_layers", "num_layers", 2),
    ]
    both_ways += {
        "qwen3_moe": [("num_experts_per_tok", "moe_router_topk", 4)],
        "granitemoe": [
            ("attention_multiplier", "softmax_scale", 0.4),
            ("num_experts_per_tok", "moe_router_topk", 2),
        ],
        "deepseek_v3": [("routed_scaling_factor", "moe_router_topk_scaling_factor", 1.5)],
    }.get(config.model_type, [])
    for key, field, value in (each for each in both_ways if draw.random() < 0.4):
        setattr(config, key, value)
        (stated if (in_config := draw.random() < 0.5) else backend)[key if in_config else field] = (
            value
        )
    return [f"policy.hf_config_overrides={json.dumps(stated)}", *cfg(model_overrides=backend)]


@pytest.mark.rotating(core=["0", "3"])
@pytest.mark.parametrize("seed", range(24))
def test_any_spelling_layout_and_overrides_give_transformers_logits_on_load_and_after_export(
    rig, tiny, tmp_path, seed
):
    draw, name = random.Random(seed), ONE_ROPE[seed % len(ONE_ROPE)]
    base = shutil.copytree(tiny.folder(name), tmp_path / "base")
    spell_config(draw, file := json.loads((base / "config.json").read_text()))
    (base / "config.json").write_text(json.dumps(file))
    lay_out(draw, base, tiny.model(name))
    meant = AutoConfig.from_pretrained(base)
    overrides = [f"policy.model_name={base}", *draw_overrides(draw, meant)]

    on_load = rig.policy(*overrides).logprobs(train_group(PROMPT, [COMPLETION]))
    assert_gives(
        AutoModelForCausalLM.from_pretrained(base, config=meant, dtype=torch.float32), on_load
    )
    run, expected = trained(rig, tmp_path / "run", *overrides, *draw.choice([[], LORA]))
    assert np.abs(expected - on_load).max() > 0.01
    export(run.checkpoints, tmp_path / "out")
    assert_gives(load(tmp_path / "out"), expected)


@given(st.randoms(use_true_random=False), st.sampled_from(ONE_ROPE))
def test_a_config_is_read_as_transformers_reads_it_and_written_so_that_it_reads_alike(
    tiny, draw, name
):
    spell_config(draw, file := json.loads((tiny.folder(name) / "config.json").read_text()))
    file.pop("time_step_limit", None)  # whose spelling of infinity only `from_pretrained` reads
    for key in ("n_shared_experts", "q_lora_rank", "norm_topk_prob", "tie_word_embeddings"):
        if draw.random() < 0.3:
            file.pop(key, None)
    source = describe(file)
    assert describe(source.config).model == source.model
    kind = families()[source.model.family].exported_type or source.config["model_type"]
    for written in (file, {**source.config, "model_type": kind}):
        theirs, model = AutoConfig.for_model(**json.loads(json.dumps(written))), source.model
        if model.rotary_width:
            theirs.standardize_rope_params()
            rope = {"partial_rotary_factor": 1} | theirs.rope_parameters
            assert dict(model.rope) == {key: rope[key] for key in model.rope}
        assert (model.max_positions, model.tied_embeddings) == (
            theirs.max_position_embeddings,
            theirs.tie_word_embeddings,
        )
        assert model.fields.get("q_lora_rank") == getattr(theirs, "q_lora_rank", None)
        shared = getattr(theirs, "n_shared_experts", 0) * getattr(
            theirs, "moe_intermediate_size", 0
        )
        for key in ("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"):
            shared = getattr(theirs, key, shared)
        if getattr(theirs, "num_local_experts", 0):
            shared = getattr(theirs, "shared_intermediate_size", shared)
        assert (model.fields.get("moe_shared_expert_intermediate_size") or 0) == shared


def test_a_partial_rope_override_keeps_the_rest_and_an_unknown_part_is_reported(tiny):
    file = json.loads((tiny.folder("qwen2") / "config.json").read_text())
    source = describe(file, {"rope_scaling": {"factor": 2.0, "factr": 3.0}})
    assert source.model.rope == file["rope_parameters"] | {"factor": 2.0}
    assert source.unread_overrides == ("rope_scaling.factr",)


def with_file(folder, name, content):
    (folder / name).write_text(json.dumps(content))


def with_key(folder, **values):
    with_file(folder, "config.json", json.loads((folder / "config.json").read_text()) | values)


def with_a_tensor_twice(folder):
    (folder / "model.safetensors").rename(folder / "model-1.safetensors")
    save_file({"model.norm.weight": torch.ones(48)}, folder / "model-2.safetensors")


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda folder: with_key(folder, tie_word_embeddings=True), "lm_head.weight that differs"),
        (
            lambda folder: with_key(folder, layer_types=["chunked_attention", "full_attention"]),
            "layer_types",
        ),
        (
            lambda folder: with_key(folder, rope_parameters={"full_attention": {"rope_theta": 5}}),
            "by layer type",
        ),
        (lambda folder: with_key(folder, is_causal=False), "is_causal"),
        (lambda folder: with_file(folder, "adapter_config.json", {}), "PEFT adapter"),
        (with_a_tensor_twice, "model.norm.weight is in both"),
    ],
)
def test_files_that_transformers_would_read_otherwise_are_refused_by_name(
    rig, tiny, tmp_path, change, named
):
    change(folder := shutil.copytree(tiny.folder("qwen3"), tmp_path / "base"))
    with pytest.raises(InputError, match=named):
        rig.policy(f"policy.model_name={folder}")


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        (
            "deepseek_v3",
            cfg(
                moe_router_enable_expert_bias=False,
                moe_router_num_groups=2,
                moe_router_group_topk=1,
            ),
        ),
        (
            "deepseek_v3",
            cfg(
                moe_router_group_topk=None, model_overrides={"moe_router_topk_scaling_factor": None}
            ),
        ),
        ("qwen3_moe", cfg(model_overrides={"moe_router_pre_softmax": True})),
        ("qwen3_moe_dense_layer_raw_probs", cfg(model_overrides={"num_layers": 1})),
    ],
)
def test_router_settings_of_the_recipe_reach_the_exports_config(
    rig, tiny, tmp_path, name, overrides
):
    run, expected = trained(rig, tmp_path / "run", tiny.override(name), *overrides)
    export(run.checkpoints, tmp_path / "out")
    assert_gives(load(tmp_path / "out"), expected)
    assert not json.loads((tmp_path / "out/config.json").read_text()).get(
        "num_nextn_predict_layers"
    )


def test_what_a_config_cannot_state_is_announced_by_check_and_refused_by_export(rig, tmp_path):
    sigmoid = cfg(model_overrides={"moe_router_score_function": "sigmoid"})
    (warning,) = findings("quickstart", *sigmoid, level="warning")
    assert "--inexact" in warning.message
    run, _ = trained(rig, tmp_path / "run", *sigmoid)
    assert "moe_router_score_function = sigmoid" in export(
        run.checkpoints, tmp_path / "out", status=2
    )
    assert not (tmp_path / "out").exists()
    assert "warning: The export would not be" in export(
        run.checkpoints, tmp_path / "out", "--inexact"
    )


def test_an_adapter_is_refused_where_the_recipe_changed_the_base(rig, tiny, tmp_path):
    yarn = f"policy.hf_config_overrides.rope_scaling={json.dumps(SCALINGS[2])}"
    run, _ = trained(rig, tmp_path / "run", tiny.override("llama"), *LORA, yarn)
    assert "cannot carry the recipe's rope" in export(
        run.checkpoints, tmp_path / "out", "--adapter", status=2
    )


def test_the_export_keeps_the_bases_sampling_defaults_after_the_base_has_gone(rig, tiny, tmp_path):
    base = shutil.copytree(tiny.folder("llama"), tmp_path / "base")
    said = {
        "do_sample": True,
        "temperature": 0.6,
        "top_p": 0.95,
        "eos_token_id": [12, 11],
        "pad_token_id": 12,
    }
    with_file(base, "generation_config.json", said)
    run, _ = trained(
        rig, tmp_path / "run", f"policy.model_name={base}", "policy.generation.stop_token_ids=[3]"
    )
    shutil.rmtree(base)
    export(run.checkpoints, tmp_path / "out")
    assert json.loads((tmp_path / "out/generation_config.json").read_text()) == said | {
        "eos_token_id": [12, 11, 3]
    }
