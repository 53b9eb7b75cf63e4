"""`plan` with vLLM, and with generation on GPUs of its own."""

import math
import re
from pathlib import Path

import pytest

from nemo_rl_moe.config.catalog import shipped_recipes
from nemo_rl_moe.config.inactive import ENGINE, VLLM_CFG, VLLM_KWARGS
from nemo_rl_moe.config.loading import read_recipe
from nemo_rl_moe.planner.case import Case
from nemo_rl_moe.planner.hardware import GIB, GPUS
from nemo_rl_moe.planner.memory import whole_gpu
from nemo_rl_moe.planner.search import Search
from nemo_rl_moe.spec.resolved import ResolvedConfig
from tests.support.commands import document, run
from tests.support.rig import cfg, findings
from tests.unit.test_placement import apart
from tests.unit.test_recipes import ROOTS
from tests.unit.test_vllm_recipes import VLLM, under

BUILT_IN, QWEN, DEEPSEEK = (
    "grpo-qwen3-30ba3b-4n8g",
    "grpo-qwen3-30ba3b-4n8g-vllm",
    "grpo-deepseek-v3-32n8g-vllm",
)
H100 = GPUS["h100"].memory
SHARE = f"{VLLM_CFG}.gpu_memory_utilization"
# Qwen3-30B-A3B, in parameters: an expert, the embedding, and a layer's norms and router.
EXPERT, TABLE, UNSPLIT = 3 * 2048 * 768, 151936 * 2048, 2 * 2048 + 2 * 128 + 128 * 2048


def ranks_of(name, *overrides):
    case = Case.of(ResolvedConfig.of(read_recipe(name, overrides)))
    return case.generation.ranks


def attention(heads, kv_heads):
    return 2048 * 128 * (2 * heads + 2 * kv_heads)


@pytest.mark.parametrize(
    ("tp", "ep", "layer", "kv_heads"),
    [
        (1, 1, attention(32, 4) + 128 * EXPERT, 4),
        (2, 1, attention(16, 2) + 64 * EXPERT, 2),
        (8, 1, attention(4, 1) + 16 * EXPERT, 1),  # two ranks have each KV head
        (2, 16, attention(16, 2) + 8 * EXPERT, 2),
    ],
)
def test_a_vllm_ranks_weights_and_cache_by_hand(tp, ep, layer, kv_heads):
    (rank,) = ranks_of(QWEN, *under(VLLM_CFG, tensor_parallel_size=tp, expert_parallel_size=ep))
    assert rank.weights == 2 * (48 * (layer + UNSPLIT) + 2 * TABLE // tp + 2048)
    assert rank.one_sequence == 4096 * 48 * kv_heads * 2 * 128 * 2


def test_vllms_stages_share_out_the_model_and_latents_are_cached_whole():
    stages = ranks_of(DEEPSEEK, *under(VLLM_CFG, tensor_parallel_size=1, pipeline_parallel_size=4))
    assert [stage.layers for stage in stages] == [15, 15, 16, 15]
    assert sum(stage.parameters for stage in stages) == 671_026_404_352
    assert ranks_of(DEEPSEEK)[0].cache.per_token == 61 * (512 + 64) * 2


def test_on_a_shared_gpu_vllm_and_the_optimizer_take_turns():
    (stage,), (alone,) = (document("plan", name)["stages"] for name in (QWEN, BUILT_IN))
    device, host, state = stage["device"], stage["host"], alone["device"]["saving"]
    weights = ranks_of(QWEN)[0].weights
    resident = state["weights"] + (4 + 2) * GIB
    assert sum(device["generation"].values()) == resident + math.ceil(0.6 * H100)
    assert device["training"] == alone["device"]["training"] | {"vLLM runtime": 2 * GIB}
    # A bucket has the embedding and a round of a quarter GiB. vLLM, with TP, holds two.
    layer = 2 * (attention(16, 2) + 64 * EXPERT + UNSPLIT)
    assert sum(device["transfer"].values()) == resident + weights + layer + 3 * (
        2 * TABLE + GIB // 4
    )
    assert (host["generation"]["optimizer"], host["generation"]["gradients"]) == (
        state["optimizer"],
        state["gradients"],
    )
    assert (host["training"]["vLLM weights"], "optimizer" in host["training"]) == (weights, False)


def test_apart_each_side_has_only_its_own():
    overrides = [*apart(5, 8, num_nodes=1), "policy.refit_buffer_size_gb=2"]
    found, alone = document("plan", QWEN, *overrides), document("plan", BUILT_IN)["stages"][0]
    policy, (engine,) = found["stages"][0]["device"], found["engine"]["stages"]
    assert (found["layout"], found["engine"]["layout"]) == (
        "32 ranks (DP32 EP8)",
        "4 replicas (TP2)",
    )
    assert policy["training"] == alone["device"]["training"]
    assert policy["generation"] == alone["device"]["saving"]
    assert policy["transfer"] == alone["device"]["saving"] | {"bucket": 2 * GIB}
    layer = 2 * (attention(16, 2) + 64 * EXPERT + UNSPLIT)
    assert engine["peak_bytes"] == math.ceil(0.6 * H100) + (2 + 1 + 2 * 2) * GIB + layer
    assert "GiB on a rank of the engine" in run("plan", QWEN, *overrides).stdout
    sparse = document("plan", QWEN, *overrides, "policy.generation.refit_transport=vllm_s3_sparse")
    sent, received = (
        side["stages"][0]["host"]["generation"] for side in (sparse, sparse["engine"])
    )
    assert sent["last weight update"] == policy["training"]["weights"]
    assert received["last weight update"] == ranks_of(QWEN)[0].weights


def test_the_built_in_engine_apart_holds_weights_and_a_cache_in_its_own_layout():
    overrides = [*apart(5, 8, num_nodes=1), f"{ENGINE}.expert_model_parallel_size=4"]
    (stage,) = document("plan", BUILT_IN, *overrides)["engine"]["stages"]
    terms = stage["device"]["generation"]
    assert terms.keys() == {"weights", "runtime", "KV cache", "workspace", "logits"}
    layer = attention(32, 4) + 32 * EXPERT + UNSPLIT
    assert terms["weights"] == 2 * (48 * layer + 2 * TABLE + 2048)


@pytest.mark.parametrize(
    ("overrides", "said", "step"),
    [
        ([f"{SHARE}=0.3"], r"gives vLLM 23.7 GiB, .* 28.4 of weights.* Raise it to (0.\d+)", -0.01),
        ([f"{SHARE}=0.9"], r"leaves 7.9 GiB, and the policy's weights.* Lower it to (0.\d+)", 0.01),
        ([*apart(5, 8, num_nodes=1), f"{SHARE}=1"], r"update's buffers.* to (0.\d+)", 0.01),
    ],
)
def test_a_wrong_share_of_the_gpu_is_named_with_the_nearest_that_fits(overrides, said, step):
    found = document("plan", QWEN, *overrides)
    (problem,) = found["engine"]["problems"]
    assert not found["fits"]
    assert problem in run("plan", QWEN, *overrides).stdout
    nearest = float(re.search(said, problem)[1])
    assert document("plan", QWEN, *overrides, f"{SHARE}={nearest}")["fits"]
    assert not document("plan", QWEN, *overrides, f"{SHARE}={nearest + step}")["fits"]


def test_nothing_is_proposed_while_vllm_itself_does_not_fit():
    found = document("plan", QWEN, f"{VLLM_CFG}.tensor_parallel_size=1")
    assert (found["fits"], found["alternatives"], found["fewest_nodes"]) == (False, [], None)
    assert (found["largest_term"]["term"], found["largest_term"]["side"]) == (
        "vLLM weights",
        "engine",
    )


def test_a_stated_cache_size_replaces_the_share():
    overrides = [f"{SHARE}=0.1", f"{VLLM_KWARGS}.kv_cache_memory_bytes={GIB}"]
    found = document("plan", QWEN, *overrides)
    assert (found["fits"], found["stages"][0]["device"]["generation"]["vLLM KV cache"]) == (
        True,
        GIB,
    )


def test_on_a_cpu_vllm_is_a_process_of_its_own_with_a_cache_for_one_step():
    found = document("plan", "quickstart", *VLLM)
    (policy,), (engine,) = found["stages"], found["engine"]["stages"]
    # 16 x 16 sequences x (512 + 2 blocks of 128) tokens x 1,024 bytes
    assert engine["device"]["generation"]["vLLM KV cache"] == 256 * 768 * 1024
    assert "vLLM weights" not in policy["device"]["generation"]
    assert found["host_bytes"] == 2 * (policy["peak_bytes"] + engine["peak_bytes"])


@pytest.mark.parametrize("name", ROOTS)
def test_the_vllm_recipes_fit_the_gpus_that_they_are_for(name):
    gpu = "gb200" if name.endswith("4g") else "h100"
    assert document("plan", f"{name}-vllm", "--gpu", gpu, "--host-memory", 2048)["fits"]


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        (QWEN, under(VLLM_CFG, tensor_parallel_size=8, pipeline_parallel_size=4)),
        (QWEN, apart(7, 8, num_nodes=3)),
        (BUILT_IN, [*apart(5, 8, num_nodes=1), *cfg(expert_model_parallel_size=4)]),
    ],
)
def test_a_proposal_fits_as_stated_and_leaves_the_engine_alone(name, overrides):
    found = document("plan", name, *overrides)
    assert len(found["alternatives"]) == 4
    for each in [*found["alternatives"][:2], found["fewest_nodes"]]:
        assert findings(name, *overrides, *each["overrides"]) == []
        then = document("plan", name, *overrides, *each["overrides"])
        assert (then["fits"], then["layout"]) == (True, each["layout"])
        assert max(stage["peak_bytes"] for stage in then["stages"]) == each["peak_bytes"]
        assert then["engine"]["layout"] == found["engine"]["layout"]
    nodes = ResolvedConfig.of(read_recipe(name, [*overrides, *each["overrides"]])).get(
        "cluster.num_nodes"
    )
    assert found["fewest_nodes"]["nodes"] == nodes


def test_a_split_node_is_not_grown_into_several():
    overrides = [*apart(1, 8, gpus_per_node=4), *cfg(expert_model_parallel_size=4)]
    assert document("plan", QWEN, *overrides)["fewest_nodes"] is None
    assert "generation takes whole ones" in run("plan", QWEN, *overrides).stdout


def test_every_cluster_recipe_fits_in_one_wave_or_in_those_that_the_manual_gives():
    manual = (Path(__file__).parents[2] / "docs/memory.md").read_text()
    rows = re.findall(r"^\| `(\S+)` \| ([\d,]+) \| ([\d,]+) \| (\d+) \|$", manual, re.MULTILINE)
    stated = {name: [int(each.replace(",", "")) for each in figures] for name, *figures in rows}
    found = {}
    for name in shipped_recipes():
        resolved = ResolvedConfig.of(read_recipe(name))
        if resolved.get("cluster.device") == "cpu":
            continue
        case, gpu = Case.of(resolved), GPUS["gb200" if "n4g" in name else "h100"]
        search = Search(resolved, case, gpu, None)
        stages = [whole_gpu(case, stage, search.engine) for stage in range(len(case.stages))]
        assert search.engine_fits and all(map(search.holds, stages)), name
        sequences = case.generation.replica_sequences
        at_once = case.generation.sequences_at_once(gpu.memory)
        if at_once < sequences:
            found[name] = [sequences, at_once, math.ceil(sequences / at_once)]
    assert found == stated


@pytest.mark.rotating
def test_plan_says_when_a_rollout_takes_several_waves():
    # A token has 48 layers x 2 KV heads x 256 values of 2 bytes. A group stores its prompt once.
    group = (512 + 32 * 3584) * 48 * 2 * 256 * 2
    for groups, at_once, waves in ((4, 128, 1), (1, 32, 4)):
        cache = f"{VLLM_KWARGS}.kv_cache_memory_bytes={groups * group}"
        engine = document("plan", QWEN, cache)["engine"]
        assert (engine["sequences"], engine["sequences_at_once"]) == (128, at_once)
        assert engine["waves"] == waves
    assert "takes 2 waves: a replica runs 104 of its 128" in run("plan", QWEN).stdout
    for enough in (["--completion-tokens", 2900], [f"{SHARE}=0.7"]):
        assert "waves" not in (said := run("plan", QWEN, *enough).stdout) and "It fits" in said
    assert document("plan", QWEN, f"{VLLM_KWARGS}.max_num_seqs=16")["engine"]["waves"] == 8


@pytest.mark.parametrize("recipe", ["quickstart-sft", "quickstart-dpo", "quickstart-rm"])
def test_a_recipe_that_samples_nothing_is_planned_without_a_rollout(recipe):
    found = document("plan", recipe, "--gpu", "h100")
    assert (found["engine"]["sequences"], found["engine"]["waves"]) == (0, 0)
    assert {each["seconds"]["generation"] for each in (found, *found["alternatives"])} == {0}
