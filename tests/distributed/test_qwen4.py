"""What only Qwen4 has: an n-gram table split over ranks, and several residual streams."""

import json
import shutil

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from nemo_rl_moe.errors import InputError
from nemo_rl_moe.models.source import describe, find_model
from nemo_rl_moe.spec.layout import Layout
from tests.distributed.test_every_family import TWO_STEPS, assert_one_ranks_numbers
from tests.distributed.test_layouts import FULL, LORA, REPLAY, SCALED, SHARD, selective
from tests.distributed.test_parity import LONG, assert_matches
from tests.support import probes
from tests.support.families import family
from tests.support.rig import findings, laid_out
from tests.support.vllm import vllm_cfg

RECIPE = "grpo-qwen4-flash-next-16n8g"
# name: what defines the run, its layout, and switches that must not change the numbers
LAYOUTS = {
    "dp-ep": ([], Layout(4, ep=2), selective("layernorm", "core_attn", "moe")),
    "pp-ep": ([], Layout(4, pp=2, ep=2), FULL),
    "lora-pp-tp": (LORA, Layout(4, pp=2, tp=2), FULL),
    "sharded-and-scaled-experts": (SCALED, Layout(3), SHARD),
}


@pytest.mark.rotating
@pytest.mark.parametrize("case", LAYOUTS)
def test_a_layout_gives_one_ranks_numbers(rig, case):
    run, layout, switches = LAYOUTS[case]
    run = [*family("qwen4_moe"), *run, *REPLAY, TWO_STEPS]
    assert_one_ranks_numbers(rig, run, layout, switches)


@pytest.mark.rotating
def test_the_experts_ranks_load_their_own_rows_of_the_table(rig, tiny):
    policy = rig.policy(tiny.override("qwen4_exp"), *LONG, layout=Layout(2, tp=2, ep=2))
    assert_matches(policy, tiny.model("qwen4_exp"))
    whole = tiny.model("qwen4_exp").model.layers[1].ple.ple_embedding.ngram_embedding.weight
    for held, half in zip(policy.each(probes.weights), whole.detach().chunk(2), strict=True):
        rows = [values for name, values in held.items() if ".ngram_embedding." in name]
        np.testing.assert_array_equal(np.concatenate(rows), half)


@pytest.mark.rotating
def test_files_whose_hash_is_not_the_configs_are_refused(rig, tiny, tmp_path):
    folder = shutil.copytree(tiny.folder("qwen4_exp"), tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.1.ple.ple_embedding.layer_multipliers"] += 2
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(InputError, match="layer_multipliers is not what seed"):
        rig.policy(f"policy.model_name={folder}")


def test_the_published_shape_gives_the_published_hash_and_shards():
    ngrams = find_model("Qwen/Qwen3.8-Flash-Next").model.options.ngrams[1]
    assert ngrams.multipliers == [23703573157769, 20109073645365, 8052911324071]
    assert [shape for _, shape in ngrams.table.hf_shapes()] == [(2_500_012, 160)] * 128


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("ple_layer_ids", [2]),
        ("ple_layer_ids", 1),
        ("eos_token_id", None),
        ("ple_embed_dim", 30),
        ("indexer_budget", 5),
        ("indexer_kv_heads", 2),
        ("indexer_head_dim", 8),
        ("output_gate_type", "gelu"),
        ("hc_count", 1),
    ],
)
def test_a_config_that_transformers_refuses_is_refused_by_its_key(key, value):
    config = json.loads(json.dumps(find_model("random:qwen4_moe").config))
    with pytest.raises(InputError, match=key):
        describe(config | {key: value})


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (vllm_cfg(pipeline_parallel_size=2), "lack the token ids"),
        (["policy.precision=float32"], "Use bfloat16"),
        (["cluster.device=cpu"], "only for GPUs"),
    ],
)
def test_what_vllm_cannot_run_is_refused(overrides, message):
    assert not findings(RECIPE)
    assert any(message in finding.message for finding in findings(RECIPE, *overrides))


def test_cp_must_divide_the_channels_of_the_convolution():
    stated = family("qwen4_moe", hc_count=3, hidden_size=62)
    (finding,) = findings("quickstart", *stated, *laid_out(Layout(4, cp=4)))
    assert "186 channels of the n-grams' convolution" in finding.message
