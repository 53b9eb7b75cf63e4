"""Hold our account of Megatron-Core to the library."""

import ast
import dataclasses
import warnings
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from nemo_rl_moe.checks.check import check
from nemo_rl_moe.config.loading import read_recipe
from nemo_rl_moe.spec import megatron_defaults
from nemo_rl_moe.spec.layout import Layout
from nemo_rl_moe.spec.plan import Plan
from nemo_rl_moe.spec.policy_spec import PolicySpec
from tests.support import probes
from tests.support.rig import cfg

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    from megatron.core.distributed import DistributedDataParallelConfig
    from megatron.core.optimizer import OptimizerConfig
    from megatron.core.transformer import TransformerConfig

    from nemo_rl_moe.mcore.config import PolicyTransformerConfig


@pytest.mark.parametrize(
    ("table", "config"),
    [
        (megatron_defaults.TRANSFORMER, TransformerConfig),
        (megatron_defaults.OPTIMIZER, OptimizerConfig),
        (megatron_defaults.DDP, DistributedDataParallelConfig),
    ],
)
def test_our_table_of_defaults_is_megatrons(table, config):
    theirs = {field.name: field.default for field in dataclasses.fields(config)}
    ours = {
        name: getattr(torch, value) if name.endswith("s_dtype") else value
        for name, value in table.items()
    }
    assert ours == {name: theirs[name] for name in table}


def literal_defaults(package, *files):
    """Read from the source, since one Python cannot import both versions. Defaults that are not literals stay text."""
    classes = [node for file in files for node in ast.parse((package / file).read_text()).body]
    fields = [field for node in classes if isinstance(node, ast.ClassDef) for field in node.body]
    defaults = {}
    for field in (field for field in fields if isinstance(field, ast.AnnAssign) and field.value):
        value = next(
            (each.value for each in getattr(field.value, "keywords", ()) if each.arg == "default"),
            field.value,
        )
        literal = isinstance(value, ast.Constant)
        defaults.setdefault(
            field.target.id, value.value if literal else ast.unparse(value).removeprefix("torch.")
        )
    return defaults


@pytest.mark.parametrize("version", ["0.16.1", "0.21.0"])
def test_our_tables_of_defaults_hold_for_both_versions(version):
    package = Path(__file__).parents[2] / f".venv/megatron-{version}/megatron/core"
    if not package.is_dir():
        pytest.skip("`make test` fetches both versions' sources")
    transformer = megatron_defaults.transformer_defaults(version)
    tables = {
        ("transformer/transformer_config.py", "model_parallel_config.py"): transformer,
        ("optimizer/optimizer_config.py",): megatron_defaults.OPTIMIZER,
        ("distributed/distributed_data_parallel_config.py",): megatron_defaults.DDP,
    }
    for files, table in tables.items():
        theirs = literal_defaults(package, *files)
        assert table == {name: theirs[name] for name in table}


def test_our_own_fields_have_the_defaults_that_check_assumes():
    ours = {field.name: field.default for field in dataclasses.fields(PolicyTransformerConfig)}
    assert ours.items() >= megatron_defaults.EXTENSIONS.items()


def test_the_derived_defaults_are_megatrons():
    config = TransformerConfig(
        num_layers=1, hidden_size=8, num_attention_heads=2, tensor_model_parallel_size=2
    )
    for name, derive in megatron_defaults.DERIVED.items():
        assert getattr(config, name) == derive(vars(config))


SIZE = st.sampled_from([1, 1, 1, 1, 2, 2, 2, 3, 4])
END = st.sampled_from([None, None, None, None, 1, 2, 3])


@st.composite
def layouts_and_shapes(draw):
    layout = Layout(
        draw(st.sampled_from([4, 6, 8, 12, 24, 48, 48])), *(draw(SIZE) for _ in range(5))
    )
    family = draw(st.sampled_from(["qwen3_moe", "qwen3_moe", "deepseek_v3", "llama"]))
    heads, kv_heads = draw(st.sampled_from([(4, 2), (12, 12), (12, 4), (12, 1), (6, 3)]))
    shape = {
        "num_hidden_layers": draw(st.sampled_from([4, 5, 6, 12])),
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": draw(st.sampled_from([6, 8])),
        "intermediate_size": draw(st.sampled_from([24, 24, 10])),
        "moe_intermediate_size": draw(st.sampled_from([24, 24, 10])),
        "num_experts": draw(st.sampled_from([12, 12, 8])),
    }
    ends = cfg(
        num_layers_in_first_pipeline_stage=draw(END), num_layers_in_last_pipeline_stage=draw(END)
    )
    return [
        *layout.overrides(),
        *cfg(sequence_parallel=(layout.tp > 1) != (draw(st.integers(0, 7)) == 7)),
        *(ends if layout.pp > 1 else ()),
        f"policy.model_name=random:{family}",
        f"policy.hf_config_overrides={shape}",
    ]


@pytest.mark.slow
def test_check_accepts_exactly_the_layouts_that_megatron_builds(rig):
    """Megatron builds every stage, in a worker whose process group only pretends to have peers."""
    policy, outcomes = rig.policy(), []

    @settings(max_examples=200, suppress_health_check=list(HealthCheck))
    @given(layouts_and_shapes())
    def agree(overrides):
        plan = Plan.of(read_recipe("quickstart", overrides))
        refusals = [str(finding) for finding in check(plan) if finding.blocks]
        (objection,) = policy.each(
            probes.megatrons_objection, PolicySpec.of(plan, None, None, frozenset())
        )
        assert bool(refusals) == bool(objection), (refusals, objection)
        outcomes.append(bool(refusals))

    agree()
    assert min(outcomes.count(True), outcomes.count(False)) > 30
