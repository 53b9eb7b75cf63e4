"""Recipes for NeMo RL's other backends and engines, and its twin keys, folded onto our keys."""

import json
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.optim import lr_scheduler

from nemo_rl_moe.checks.explain import effective_values
from nemo_rl_moe.config.loading import load_recipe, read_recipe
from nemo_rl_moe.config.schema.dtensor import SCHEDULERS
from nemo_rl_moe.mcore.schedule import TorchRates
from nemo_rl_moe.models.modules import adapted_linears
from nemo_rl_moe.spec.resolved import ResolvedConfig
from tests.support.commands import document, run
from tests.support.dtensor import DTENSOR, scheduler
from tests.support.rig import findings

CFG = "policy.dtensor_cfg"
MOE = "grpo-qwen3-30ba3b-4n8g"  # its megatron_cfg has a layout, a frozen router and a schedule
RECIPE = f"""\
defaults: {MOE}
policy:
  megatron_cfg: {{enabled: false, tensor_model_parallel_size: 3, no_such_key: 1}}
  dtensor_cfg:
    enabled: true
    tensor_parallel_size: 2
    context_parallel_size: 2
    expert_parallel_size: 8
    sequence_parallel: false
    activation_checkpointing: true
    cpu_offload: true
    automodel_kwargs: {{backend: {{gate_precision: float64}}}}
  optimizer:
    name: torch.optim.Adam
    kwargs: {{lr: 2.0e-6, betas: [0.8, 0.95]}}
"""


@pytest.fixture
def recipe(write):
    return write("dtensor.yaml", RECIPE)


def resolve(name, *overrides):
    return ResolvedConfig.of(read_recipe(name, overrides))


def refusal(name, *overrides):
    (finding,) = findings(name, *overrides)
    return finding


def test_explain_gives_each_value_with_the_key_and_line_that_it_came_from(recipe):
    backend = document("explain", recipe, f"{CFG}.context_parallel_size=4")["backend"]
    expected = {
        "tensor_model_parallel_size": (2, f"{CFG}.tensor_parallel_size", ":6"),
        "context_parallel_size": (4, f"{CFG}.context_parallel_size", "command line"),
        "expert_model_parallel_size": (8, f"{CFG}.expert_parallel_size", ":8"),
        "recompute_granularity": ("full", f"{CFG}.activation_checkpointing", ":10"),
        "moe_router_dtype": ("fp64", f"{CFG}.automodel_kwargs.backend.gate_precision", ":12"),
        "optimizer.lr": (2e-6, "policy.optimizer.kwargs.lr", ":15"),
        "optimizer.adam_beta2": (0.95, "policy.optimizer.kwargs.betas", ":15"),
        "optimizer.weight_decay": (0, "policy.optimizer.name", ":14"),
        "optimizer.decoupled_weight_decay": (False, "policy.optimizer.name", ":14"),
        "optimizer.use_distributed_optimizer": (True, f"{CFG}.enabled", ":5"),
        "sequence_parallel": (True, f"{CFG}.tensor_parallel_size", ":6"),  # experts need it
    }
    for field, (value, key, line) in expected.items():
        entry = backend[field]
        assert (entry["value"], entry["key"]) == (value, key), field
        assert entry["source"].endswith(line), field
    assert backend["context_parallel_size"]["overrode"][0]["value"] == 2
    assert f":6 ({CFG}.tensor_parallel_size)" in run("explain", recipe).stdout


def test_a_disabled_megatron_cfg_has_no_say_and_one_warning_names_the_backend(recipe):
    without = effective_values(resolve(recipe, "policy.megatron_cfg=null"))
    assert effective_values(resolve(recipe)) == without
    assert without["policy.megatron_cfg.optimizer.optimizer_cpu_offload"] is True
    assert findings(recipe) == []
    assert [each.key for each in findings(recipe, level="warning")] == [f"{CFG}.enabled"]
    assert load_recipe(recipe)["policy"]["megatron_cfg"]["tensor_model_parallel_size"] == 3


@pytest.mark.parametrize(
    ("key", "instead"),
    [
        ("optimizer.lr", "policy.optimizer.kwargs.lr"),
        ("pipeline_model_parallel_size", f"{CFG}.on_megatron.pipeline_model_parallel_size"),
    ],
)
def test_an_override_of_megatron_cfg_is_told_the_key_that_works(recipe, key, instead):
    ignored = f"policy.megatron_cfg.{key}=2"
    assert resolve(recipe, ignored).fields.values[key] != 2
    assert findings(recipe, ignored, level="warning")[0].message.endswith(f"State {instead}.")
    assert resolve(recipe, f"{instead}=2").fields.values[key] == 2


def test_a_refusal_names_the_recipes_own_key_and_line(recipe):
    finding = refusal(recipe, "cluster.num_nodes=1", "cluster.gpus_per_node=4")
    assert finding.message.startswith(f"{CFG}.expert_parallel_size = 8 does not fit")
    assert "Use expert_parallel_size=4" in finding.message
    assert (finding.key, finding.source[-2:]) == (f"{CFG}.expert_parallel_size", ":8")


def test_a_teachers_section_is_folded_too_and_its_optimizer_is_never_judged():
    teacher = {
        "megatron_cfg": {"enabled": False, "tensor_model_parallel_size": 5},
        "dtensor_cfg": {"enabled": True, "tensor_parallel_size": 2},
        "optimizer": {"name": "torch.optim.Muon"},
    }
    stated = "quickstart-distillation", "cluster.gpus_per_node=2", f"teacher={json.dumps(teacher)}"
    assert findings(*stated) == []
    (backend,) = document("explain", *stated)["roles"].values()
    entry = backend["tensor_model_parallel_size"]
    assert (entry["value"], entry["key"]) == (2, "teacher.dtensor_cfg.tensor_parallel_size")
    refused = findings(*stated, "teacher.dtensor_cfg.context_parallel_size=3")
    assert {each.key for each in refused} == {"teacher.dtensor_cfg.context_parallel_size"}


def test_a_recipe_that_enables_both_backends_is_refused():
    assert "both true" in refusal(MOE, *DTENSOR, "policy.megatron_cfg.enabled=true").message


def test_a_secret_stays_hidden_under_its_folded_name(recipe, monkeypatch):
    monkeypatch.setenv("HIDDEN", "0.000123")
    stated = f"{CFG}.env_vars.A=${{oc.env:HIDDEN}}", "policy.optimizer.kwargs.lr=${oc.env:HIDDEN}"
    resolved = resolve(recipe, *stated)
    assert resolved.fields.optimizer.lr == 0.000123
    assert "0.000123" not in json.dumps(effective_values(resolved))


def test_plan_proposes_overrides_that_fit_where_fsdp_would_have_sharded(recipe):
    unsharded = [f"{CFG}.{kind}_parallel_size=1" for kind in ("tensor", "context", "expert")]
    found = document("plan", recipe, *unsharded)
    assert not found["fits"]
    assert "policy.megatron_cfg" not in json.dumps(found)
    for proposal in (found["alternatives"][0], found["fewest_nodes"]):
        again = document("plan", recipe, *unsharded, *proposal["overrides"])
        assert (again["fits"], again["layout"]) == (True, proposal["layout"])


LINEAR, SCHEDULER = scheduler("LinearLR"), "policy.scheduler"
REFUSED = [
    ("policy.optimizer.name", "this.SGD", "", "this.SGD is unsupported"),
    ("policy.optimizer.name", None, "", "must be stated"),
    ("policy.optimizer", None, "policy.optimizer.kwargs.lr", "must be stated"),
    ("policy.optimizer.kwargs.amsgrad", True, "", "unsupported"),
    ("policy.optimizer.kwargs.exp_avg_dtype", "torch.uint8", "", "must be torch.float32"),
    ("policy.optimizer.kwargs.betas", [0.9], "", "at least 2"),
    ("policy.hf_config_overrides.router_aux_loss_coef", 0.01, "", "Set it to 0"),
    (f"{CFG}.automodel_kwargs.freeze_config.freeze_language_model", True, "", "unsupported"),
    (f"{CFG}.automodel_kwargs.backend.fake_balanced_gate", True, "", "unsupported"),
    (f"{CFG}.tensor_paralel_size", 2, "", "Did you mean tensor_parallel_size"),
    (f"{CFG}.on_megatron.fp8_cfg.enabled", True, "", "unsupported"),
    (SCHEDULER, {"name": "this.LinearLR"}, f"{SCHEDULER}.name", "this.LinearLR is unsupported"),
    (SCHEDULER, scheduler("StepLR"), f"{SCHEDULER}.name", "needs kwargs.step_size"),
    (SCHEDULER, scheduler("LinearLR", gamma=1), f"{SCHEDULER}.kwargs.gamma", "takes start_factor"),
    (SCHEDULER, [LINEAR], "", "milestones"),
    (SCHEDULER, [LINEAR, LINEAR, {"milestones": []}], "", "milestones"),
    (SCHEDULER, [LINEAR, LINEAR, LINEAR, {"milestones": [4, 4]}], "", "must rise"),
]


@pytest.mark.parametrize(("key", "value", "blamed", "said"), REFUSED)
def test_what_cannot_be_honoured_is_refused_by_name_and_never_imported(
    recipe, monkeypatch, key, value, blamed, said
):
    monkeypatch.delitem(sys.modules, "this", raising=False)
    finding = refusal(recipe, f"{key}={json.dumps(value)}")
    assert (finding.key, said in finding.message) == (blamed or key, True), finding
    assert "this" not in sys.modules


ARGUMENTS = {
    **dict.fromkeys(("factor", "start_factor", "end_factor", "gamma"), st.floats(0.01, 1)),
    **dict.fromkeys(("total_iters", "T_max", "T_0", "T_mult", "step_size"), st.integers(1, 9)),
    "power": st.floats(0.5, 3),
    "eta_min": st.floats(0, 0.01),
    "milestones": st.lists(st.integers(0, 9), max_size=3),
}
PHASES = st.sampled_from(list(SCHEDULERS)).flatmap(
    lambda name: st.tuples(
        st.just(name),
        st.fixed_dictionaries(
            {each: ARGUMENTS[each] for each in SCHEDULERS[name][0]},
            optional={each: ARGUMENTS[each] for each in SCHEDULERS[name][1]},
        ),
    )
)


@given(st.lists(PHASES, min_size=1, max_size=3), st.integers(0, 15))
def test_any_schedule_gives_torchs_rates_also_from_a_later_tick(phases, resumed_at):
    milestones = [4, 9][: len(phases) - 1]
    optimizer = torch.optim.AdamW([torch.zeros(1)], lr=0.1)
    parts = [getattr(lr_scheduler, name)(optimizer, **kwargs) for name, kwargs in phases]
    oracle = lr_scheduler.SequentialLR(optimizer, parts, milestones)
    stated = [*(scheduler(name, **kwargs) for name, kwargs in phases), {"milestones": milestones}]
    rates = TorchRates(stated, 0.1)
    for tick in range(16):
        if tick >= resumed_at:
            assert rates.at(tick) == optimizer.param_groups[0]["lr"]
        optimizer.step()
        oracle.step()


def with_lora(**stated):
    lora = json.dumps({"enabled": True, **stated})
    return "quickstart", *DTENSOR, "policy.model_name=random:llama", f"{CFG}.lora_cfg={lora}"


@pytest.mark.parametrize(
    ("stated", "adapted"),
    [
        ({}, "qkv proj fc1 fc2"),
        ({"match_all_linear": True, "target_modules": ["o_proj"]}, "qkv proj fc1 fc2"),
        ({"target_modules": ["q_proj", "k_proj", "*.v_proj", ".*down.*"]}, "qkv fc2"),
        ({"target_modules": ["*.layers.0.self_attn.*"]}, "qkv proj"),
        ({"exclude_modules": ["*mlp*", "*lm_head"]}, "qkv proj"),
    ],
)
def test_lora_patterns_name_hugging_faces_modules(stated, adapted):
    assert findings(*with_lora(**stated)) == []
    resolved = resolve(*with_lora(**stated))
    linears = adapted_linears(0, resolved.layers[0], resolved.get("policy.megatron_cfg.peft"))
    assert [each.name.rpartition("_")[2] for each in linears] == adapted.split()


@pytest.mark.parametrize(
    ("stated", "said"),
    [
        ({"target_modules": ["q_proj", "v_proj"]}, "part of q_proj, k_proj, v_proj"),
        ({"exclude_modules": ["up_proj"]}, "part of gate_proj, up_proj"),
        ({"target_modules": ["linear_qkv"]}, "This model has q_proj, k_proj"),
        ({"dropout": 0.1}, "use 0"),
    ],
)
def test_lora_that_megatron_cannot_build_is_refused(stated, said):
    finding = refusal(*with_lora(**stated))
    assert finding.key == f"{CFG}.lora_cfg.{next(iter(stated))}"
    assert said in finding.message


GENERATION = "policy.generation"
ENGINES = {
    "sglang": "{tp_size: 4, context_length: '4096', mem_fraction_static: 0.5, log_level: info}",
    "trtllm": "{tensor_parallel_size: 4, max_model_len: 4096, gpu_memory_utilization: 0.5}",
}


@pytest.mark.parametrize("engine", ENGINES)
def test_another_engines_recipe_runs_on_vllm_with_its_sizes(engine):
    stated = f"{GENERATION}.backend={engine}", f"{GENERATION}.{engine}_cfg={ENGINES[engine]}"
    own = "{tensor_parallel_size: 4, max_model_len: 4096, gpu_memory_utilization: 0.5}"
    expected = resolve(f"{MOE}-vllm", f"{GENERATION}.vllm_cfg={own}").engine
    assert resolve(f"{MOE}-vllm", *stated).engine == expected
    assert findings(f"{MOE}-vllm", *stated) == []
    warnings = findings(f"{MOE}-vllm", *stated, level="warning")
    assert sum("so vLLM runs" in each.message for each in warnings) == 1


@pytest.mark.parametrize(
    "stated",
    [
        "sglang_cfg.torchao_config=int8wo",
        "sglang_cfg.tp_size=many",
        "sglang_cfg.tp_size=5",
        "sglang_kwargs.json_model_override_args=x",
        "trtllm_kwargs.kv_cache_config.dtype=fp8",
        "dynamo_cfg.worker_args.extra_cli_args=[--quantization]",
    ],
)
def test_an_engines_key_that_may_change_the_samples_is_refused_under_its_name(stated):
    chosen = f"{GENERATION}.backend={stated.partition('_')[0]}"
    refused = findings(f"{MOE}-vllm", chosen, f"{GENERATION}.{stated}")
    assert {each.key for each in refused} == {f"{GENERATION}.{stated.partition('=')[0]}"}
    assert findings(f"{MOE}-vllm", f"{GENERATION}.{stated}") == []


@pytest.mark.parametrize(
    ("key", "twin", "values"),
    [
        (f"{GENERATION}.val_temperature", f"{GENERATION}.temperature", (0.5, 0.7)),
        (f"{GENERATION}.val_top_p", f"{GENERATION}.top_p", (0.5, 0.7)),
        (f"{GENERATION}.val_top_k", f"{GENERATION}.top_k", (None, 7)),
        ("grpo.adv_estimator.normalize_rewards", "grpo.normalize_rewards", (True, False)),
        ("checkpointing.async_save", "policy.megatron_cfg.checkpoint.async_save", (False, True)),
        ("policy.megatron_cfg.optimizer.clip_grad", "policy.max_grad_norm", (0.5, 0.7)),
    ],
)
def test_a_key_follows_its_twin_unless_it_is_stated(key, twin, values):
    own, followed = (
        f"{name}={json.dumps(value)}" for name, value in zip((key, twin), values, strict=True)
    )
    assert resolve("quickstart", followed).get(key) == values[1]
    assert resolve("quickstart", followed, own).get(key) == values[0]
    assert key not in [each.key for each in findings("quickstart", followed, level="note")]


def test_a_twins_default_is_no_statement():
    recipe = read_recipe("quickstart")
    assert recipe.settings["policy"]["generation"]["val_temperature"] == 1
    assert recipe.statement("policy.generation.val_temperature") is None
