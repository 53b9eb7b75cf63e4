"""A setting whose neglect would change what is learned is honoured or refused."""

import json

import pytest

from nemo_rl_moe.config.loading import read_recipe
from nemo_rl_moe.errors import InputError
from nemo_rl_moe.spec.policy_spec import PolicySpec, Schedule, settings_with_correction
from nemo_rl_moe.spec.resolved import ResolvedConfig
from nemo_rl_moe.trainer.collectors import open_collectors
from nemo_rl_moe.trainer.prepare import prepare
from tests.support.rig import CFG, cfg, findings

HF = "policy.hf_config_overrides"
CORRECTION = "loss_fn.use_importance_sampling_correction"
VLLM = ["policy.generation.backend=vllm", f"{HF}.head_dim=32"]
APART = ["policy.generation.colocated={enabled: false, resources: {gpus_per_node: 1}}"]
LORA, BF16 = f"{CFG}.peft.enabled=true", "policy.precision=bfloat16"
GDPO = [
    "grpo.adv_estimator.name=gdpo",
    "data.default.rewards=[{function: exact_match}, {function: position_match}]",
]
GSM8K = ["data.train.dataset_name=gsm8k", "data.validation.dataset_name=gsm8k"]


@pytest.mark.parametrize(
    ("overrides", "advice"),
    [
        (["data.env_name=exact_match"], "data.default.env_name = position_match"),
        (["data.split=test"], "data.train.split = train"),
        (["data.repeat=2"], "data.train.repeat = 1"),
        (["data.prompt_file=prompt.txt"], "data.train.prompt_file"),
        ([f"{HF}.rope_thetta=1000000"], "Did you mean rope_theta?"),
        ([f"{HF}.num_hiden_layers=4"], "Did you mean num_hidden_layers?"),
        ([f"{HF}.rope_scaling.factr=4"], "Did you mean factor?"),
        ([f"{HF}.attention_dropout=0.1"], "Set it to 0"),
        ([f"{HF}.router_jitter_noise=0.01"], "Set it to 0"),
        (
            [
                "grpo.reward_shaping.enabled=true",
                "grpo.reward_shaping.overlong_buffer_length=1",
                *GDPO,
            ],
            "would penalise nothing",
        ),
        (["env.math.stop_strings=[x]"], "policy.generation.stop_strings"),
        (["data.train.prompt_key=q"], "input_key"),
        (["data.add_system_prompt=true"], "system_prompt_file"),
        (["data.train.system_prompt=Be brief."], "system_prompt_file"),
        (["data.default.system_key=context"], "system_prompt_file"),
        (["data.train.chat_key=messages"], "input_key"),
        (["data.train.environment_kwargs.size=3"], "no environment"),
        (["data.default.environment_kwargs.size=3"], "no environment"),
        (["policy.max_grad_norm=0.1", *cfg(optimizer__clip_grad=1.0)], "clip_grad = 1.0 wins"),
        (["checkpointing.checkpoint_dir=saved"], "checkpointing.enabled is not stated"),
    ],
)
def test_it_is_refused_with_what_to_do_instead(overrides, advice):
    (finding,) = findings("quickstart", *overrides)
    assert overrides[0].startswith(finding.key)
    assert advice in finding.message


@pytest.mark.parametrize(
    "overrides",
    [
        ["data.env_name=position_match", "data.repeat=1", "data.dataset_name=null"],
        [f"{HF}.{each}" for each in ("attention_dropout=0", "use_cache=false", "bos_token_id=1")],
        ["data.add_system_prompt=false", "env.math.stop_strings=[]"],
        ["checkpointing.checkpoint_dir=saved", "checkpointing.enabled=false"],
        ["checkpointing.save_period=5"],
        [*GSM8K, "data.validation.split=test"],
        [*GSM8K, "data.validation.subset=socratic"],
        ["data.validation.dataset_name=DigitReversal"],
    ],
)
def test_what_changes_nothing_still_runs(overrides):
    assert findings("quickstart", *overrides) == []


def test_tools_are_refused_in_supervised_training():
    (finding,) = findings("quickstart-sft", "data.train.tools=[tools:look_up]")
    assert "tool_key" in finding.message


def test_a_file_may_hold_a_key_that_loses_to_another(write):
    stated = {
        "defaults": "quickstart",
        "data": {"dataset_name": "gsm8k", "env_name": "math"},
        "policy": {"max_grad_norm": 0.1, "megatron_cfg": {"optimizer": {"clip_grad": 1.0}}},
    }
    recipe = write("recipe.yaml", json.dumps(stated))
    assert findings(recipe) == []
    warned = {finding.key for finding in findings(recipe, level="warning")}
    assert warned == {"data.dataset_name", "data.env_name", "policy.max_grad_norm"}


@pytest.mark.parametrize(
    "more", [[], ["data.train.split=train[:90%]"], ["data.default.split=test"]]
)
def test_a_hub_data_set_is_not_validated_on_its_training_split_by_default(more):
    (finding,) = findings("quickstart", *GSM8K, *more)
    assert "Set data.validation.split" in finding.message


def test_a_split_does_not_make_one_file_two(write):
    path, other = (write(name, '{"input": "1", "output": "2"}') for name in ("a.jsonl", "b.jsonl"))
    stated = ["data.train=null", f"data.train.data_path={path}", "data.validation.split=test"]
    (finding,) = findings("quickstart", *stated, f"data.validation.data_path={path}")
    assert "would validate on the rows that data.train trains on" in finding.message
    assert findings("quickstart", *stated, f"data.validation.data_path={other}") == []


@pytest.mark.parametrize(
    ("overrides", "differs"),
    [
        ([*VLLM, LORA, BF16], True),
        ([*APART, *cfg(expert_model_parallel_size=1), LORA, BF16], True),
        ([*VLLM, *cfg(moe_expert_precision="mxfp8")], True),
        ([*VLLM, LORA], False),
        ([*VLLM, BF16], False),
        ([LORA, BF16, *cfg(moe_expert_precision="mxfp8")], False),
    ],
)
def test_the_loss_is_corrected_where_the_engine_has_other_weights(overrides, differs):
    def on_the_ranks(*more):
        resolved = ResolvedConfig.of(read_recipe("quickstart", [*overrides, *more]))
        spec = PolicySpec.of(resolved, None, Schedule("rollout", 1), frozenset())
        warnings = findings("quickstart", *overrides, *more, level="warning")
        is_on = spec.settings["loss_fn"]["use_importance_sampling_correction"]
        return is_on, any(finding.key == CORRECTION for finding in warnings)

    assert on_the_ranks() == (differs, False)
    assert on_the_ranks(f"{CORRECTION}=false") == (False, differs)


@pytest.mark.parametrize(
    ("term", "with_it", "without_it"),
    [
        ("loss_fn.reference_policy_kl_penalty=0.1", "grpo_with_kl", "by_sequence"),
        (f"{CORRECTION}=true", "by_sequence", "grpo_with_kl"),
    ],
)
def test_a_stated_term_is_refused_where_a_custom_loss_cannot_have_it(term, with_it, without_it):
    def prepared(name):
        custom = f"loss_fn.custom=tests.support.losses:{name}"
        return prepare(read_recipe("quickstart", [custom, term]))

    assert prepared(with_it).spec.needs_reference == (with_it == "grpo_with_kl")
    with pytest.raises(InputError, match="would add nothing"):
        prepared(without_it)


def test_tools_that_the_model_is_never_told_of_are_refused(write):
    template = "{% for m in messages %}{{ m.content }}<eos>{% endfor %}"
    stated = [f"policy.tokenizer.chat_template={json.dumps(template)}", "grpo.max_val_samples=1"]

    def start(*more):
        with open_collectors(prepare(read_recipe("quickstart-tools", [*stated, *more]))):
            pass

    with pytest.raises(InputError, match=r"never learn of its tools \(look_up\)"):
        start()
    described = write("system.txt", "Call look_up.")
    start(f"data.train.system_prompt_file={described}", "policy.max_total_sequence_length=64")


@pytest.mark.parametrize(
    ("recipe", "more", "is_on"),
    [
        ("grpo-deepseek-v4-flash-16n8g", [], True),
        ("grpo-glm5.1-64n8g", [], True),
        ("grpo-glm5.1-64n8g", ["policy.max_total_sequence_length=2048"], False),
        ("grpo-glm5.1-64n8g", ["policy.generation.backend=megatron"], False),
    ],
)
def test_the_correction_is_on_where_vllm_runs_part_of_attention_in_fp8(recipe, more, is_on):
    resolved = ResolvedConfig.of(read_recipe(recipe, ["policy.generation.backend=vllm", *more]))
    assert not resolved.stated(CORRECTION)
    corrected = settings_with_correction(resolved)["loss_fn"]
    assert corrected["use_importance_sampling_correction"] is is_on
