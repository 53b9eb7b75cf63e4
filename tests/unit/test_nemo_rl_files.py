"""NeMo RL's own recipe files, and how ours compare with their namesakes."""

import functools
import re
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from nemo_rl_moe.checks.check import check
from nemo_rl_moe.checks.explain import differences
from nemo_rl_moe.config.catalog import shipped_recipes
from nemo_rl_moe.config.keys import key_at
from nemo_rl_moe.config.loading import read_recipe
from nemo_rl_moe.models import source
from nemo_rl_moe.spec.resolved import ResolvedConfig
from tests.support.commands import document
from tests.support.rig import findings
from tests.unit.test_recipes import CHILDREN, ROOTS
from tools.count_nemo_rl_recipes import Verdict, tables

NO_DRAFTER = "policy.generation.vllm_kwargs.speculative_config"


@pytest.fixture
def configs(outside_data):
    return outside_data / "nemo-rl-more/examples/configs"


@pytest.fixture
def offline(monkeypatch):
    def unreachable(*_):
        raise source.HubUnavailable("offline")

    monkeypatch.setattr(source, "hub_file", unreachable)


def namesake(configs, name):
    suffix = ".v2.yaml" if name.startswith("dapo") else ".yaml"
    file = configs / "recipes/llm/performance" / f"{name}{suffix}"
    model = ["policy.model_name=deepseek-ai/DeepSeek-V3"] if "deepseek" in name else []
    return str(file), ["policy.generation.backend=megatron", *model]


@functools.cache
def by_omegaconf_alone(path):
    own = OmegaConf.load(path)
    parents = own.pop("defaults", [])
    if isinstance(parents, str):
        parents = [parents]
    inherited = OmegaConf.merge({}, *(by_omegaconf_alone(path.parent / name) for name in parents))
    for name, section in own.items_ex(resolve=False):
        if OmegaConf.is_dict(section) and section.pop("_override_", False):
            inherited.pop(name, None)
    return OmegaConf.merge(inherited, own)


@pytest.mark.slow
@pytest.mark.usefixtures("offline")
def test_every_file_resolves_as_in_omegaconf_and_can_be_checked(configs):
    paths = sorted(configs.rglob("*.yaml"))
    assert len(paths) == 187
    for path in paths:
        recipe = read_recipe(path)
        assert not any(finding.blocks for finding in recipe.findings), path
        assert recipe.stated == OmegaConf.to_container(by_omegaconf_alone(path), resolve=True), path
        refusals = [
            each for each in check(ResolvedConfig.of(recipe)) if each.level == "unsupported"
        ]
        assert all(finding.source for finding in refusals), path


@pytest.mark.parametrize("name", ROOTS)
def test_the_six_roots_pass_with_either_engine(configs, name):
    file, overrides = namesake(configs, name)
    assert findings(file, *overrides) == []
    assert findings(file, *overrides[1:]) == []


@pytest.mark.parametrize("name", ROOTS)
def test_our_vllm_recipes_ask_of_vllm_what_their_namesakes_do(configs, name):
    file, overrides = namesake(configs, name)
    theirs, ours = (
        ResolvedConfig.of(read_recipe(file, [*overrides[1:], f"{NO_DRAFTER}=null"])),
        ResolvedConfig.of(read_recipe(f"{name}-vllm")),
    )
    assert ours.engine.name == "vLLM"
    assert (ours.engine, ours.placement) == (theirs.engine, theirs.placement)


@pytest.mark.slow
@pytest.mark.usefixtures("offline")
def test_the_manual_has_the_counts_of_the_recipes_that_pass_check_unchanged(configs):
    counted = tables([Verdict.of(path) for path in sorted(configs.rglob("*.yaml"))])
    assert counted in (Path(__file__).parents[2] / "docs/nemo-rl.md").read_text()


@pytest.mark.parametrize("name", ["grpo_math_1B", "sft"])
def test_its_front_page_recipes_pass_check_and_plan_with_one_warning_on_the_backend(configs, name):
    file = str(configs / f"{name}.yaml")
    assert findings(file) == []
    on_the_backend = [each for each in findings(file, level="warning") if "tensor" in each.message]
    assert [each.key for each in on_the_backend] == ["policy.dtensor_cfg.enabled"]
    assert document("plan", file)["fits"]


@pytest.mark.parametrize("name", [*ROOTS, *CHILDREN])
def test_our_recipes_have_their_namesakes_settings(configs, name):
    assert name in shipped_recipes()
    changed = differences(
        ResolvedConfig.of(read_recipe(*namesake(configs, name))),
        ResolvedConfig.of(read_recipe(name)),
    )
    for key in ("checkpointing.async_save", "policy.megatron_cfg.checkpoint.async_save"):
        assert changed.pop(key) == (True, False)
    # Spelled out there and equal to the default here, or naming their files, trackers and
    # dispatcher.
    harmless = (
        "logger.",
        "checkpointing.checkpoint_dir",
        "data.default.",
        "data.train.seed",
        "data.max_input_seq_length",
        "grpo.adv_estimator.",
        "grpo.max_rollout_turns",
        "grpo.val_batch_size",
        "grpo.reward_shaping.max_response_length",
        "policy.tokenizer.name",
        "policy.generation.val_",
        "policy.generation.max_new_tokens",
        "policy.sequence_packing.train_mb_tokens",
        "policy.megatron_cfg.optimizer.optimizer_offload_fraction",
        "policy.megatron_cfg.mtp_loss_scaling_factor",
        "policy.megatron_cfg.pipeline_dtype",
        "policy.megatron_cfg.recompute_granularity",
        "policy.megatron_cfg.scheduler.lr_decay_iters",
    )
    remaining = {
        key
        for key, (theirs, ours) in changed.items()
        if (theirs or ours) and theirs != "flex"
        if not key.startswith(harmless) and not key.endswith("_weight_decay")
    }
    dapo_data = {
        "data.train.dataset_name",
        "data.train.split_validation_size",
        "data.validation.dataset_name",
    }
    assert remaining == (dapo_data if name.startswith("dapo") else set())


def test_a_key_where_nothing_reads_it_names_both_lines(configs):
    file, overrides = namesake(configs, "dapo-deepseek-v3-64n8g")
    (finding,) = [
        f for f in findings(file, *overrides, level="warning") if f.key == "data.dataset_name"
    ]
    assert finding.source.endswith("dapo-deepseek-v3-64n8g.v2.yaml:83")
    assert "OpenMathInstruct-2" in finding.message
    assert "grpo_math_1B.yaml:456" in finding.message


def test_its_sft_recipe_passes_with_the_megatron_backend(configs):
    switches = "policy.megatron_cfg.enabled=true", "policy.dtensor_cfg.enabled=false"
    assert findings(str(configs / "sft.yaml"), *switches) == []


# Where each of NeMo RL's config types stands in a recipe. The rest lie inside sections that take
# any key.
PLACES = {
    "policy": ["PolicyConfig"],
    "policy.sequence_packing": ["SequencePackingConfig"],
    "policy.tokenizer": ["TokenizerConfig"],
    "policy.router_replay": ["RouterReplayConfig"],
    "policy.megatron_cfg": ["MegatronConfig"],
    "policy.megatron_cfg.peft": ["MegatronPeftConfig"],
    "policy.megatron_cfg.optimizer": ["MegatronOptimizerConfig"],
    "policy.megatron_cfg.scheduler": ["MegatronSchedulerConfig"],
    "policy.megatron_cfg.distributed_data_parallel_config": ["MegatronDDPConfig"],
    "policy.dtensor_cfg": ["DTensorConfig"],
    "policy.dtensor_cfg.lora_cfg": ["LoRAConfig"],
    "policy.dtensor_cfg.moe_parallelizer": ["MoEParallelizerOptions"],
    "policy.dtensor_cfg.automodel_kwargs.backend": ["AutomodelBackendConfig"],
    "policy.dtensor_cfg.automodel_kwargs.freeze_config": ["AutomodelFreezeConfig"],
    "policy.optimizer": ["PytorchOptimizerConfig"],
    "policy.scheduler": ["SinglePytorchSchedulerConfig", "SinglePytorchMilestonesConfig"],
    "policy.generation": ["GenerationConfig", "VllmConfig", "MCoreGenerationConfig"],
    "policy.generation.vllm_cfg": ["VllmSpecificArgs"],
    "policy.generation.colocated": ["ColocationConfig"],
    "policy.generation.colocated.resources": ["OptionalResourcesConfig"],
    "policy.generation.mcore_generation_config": ["MCoreGenerationSpecificArgs", "MegatronConfig"],
    "data": [
        "DataConfig",
        *(f"{name}EvalDataConfig" for name in ("AIME", "LocalMath", "MMAU", "DailyOmni", "MMLU")),
    ],
    "data.train": ["ResponseDatasetConfig", "PreferenceDatasetConfig"],
    "cluster": ["ClusterConfig"],
    "env.math": ["MathEnvConfig"],
    "grpo": ["GRPOConfig"],
    "grpo.reward_scaling": ["RewardScalingConfig"],
    "grpo.reward_shaping": ["RewardShapingConfig"],
    "grpo.adv_estimator": ["AdvEstimatorConfig"],
    "loss_fn": ["ClippedPGLossConfig"],
    "checkpointing": ["CheckpointingConfig"],
    "logger": ["LoggerConfig", "GRPOLoggerConfig"],
    "": ["MasterConfig"],
}


def test_every_key_of_its_config_types_is_classified(outside_data):
    listed = re.findall(r"(?m)^(\w+): (.*)", (outside_data / "nemo-rl-config-keys.txt").read_text())
    assert {kind for kinds in PLACES.values() for kind in kinds} <= {kind for kind, _ in listed}
    paths = [
        f"{place}.{name}".lstrip(".")
        for place, kinds in PLACES.items()
        for kind, names in listed
        if kind in kinds
        for name in names.split()
    ]
    assert [path for path in paths if key_at(path) is None] == []
