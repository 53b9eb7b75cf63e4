"""Hold our account of Megatron-Core to the library."""

import ast
import dataclasses
import warnings
from pathlib import Path

import pytest
import torch

from nemo_rl_moe.spec import megatron_defaults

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
    """Read dataclass defaults from the source, since one Python cannot import both versions.

    Defaults that are not literals stay text.
    """
    classes = [node for file in files for node in ast.parse((package / file).read_text()).body]
    fields = [field for node in classes if isinstance(node, ast.ClassDef) for field in node.body]
    defaults = {}
    for field in (field for field in fields if isinstance(field, ast.AnnAssign) and field.value):
        keywords = {each.arg: each.value for each in getattr(field.value, "keywords", ())}
        value = keywords.get("default", field.value)
        if isinstance(value, ast.Constant):
            defaults.setdefault(field.target.id, value.value)
        else:
            defaults.setdefault(field.target.id, ast.unparse(value).removeprefix("torch."))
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
