"""The names that `vllm_server/` replaces or sets, held to the oldest and newest official source.

A name that it only reads raises when it is gone, in `test_scheduling.py` or `test_h100_config.py`,
which run that source. To set one that vLLM no longer reads would raise nothing.
"""

import ast

import pytest

from tests.support.official_vllm import VERSIONS, source_of

# file: (the function that must use the name, the name)
READERS = {
    "utils/network_utils.py": [("get_open_port", "_get_open_port")],
    "v1/engine/llm_engine.py": [("has_unfinished_requests", "dp_group")],
    "v1/executor/uniproc_executor.py": [("_init_executor", "_distributed_args")],
    "v1/engine/core.py": [("step", "execute_model"), ("step_with_batch_queue", "execute_model")],
    "lora/worker_manager.py": [("add_adapter", "_load_adapter")],
    "v1/core/sched/scheduler.py": [("update_from_output", "take_output")],
    "model_executor/model_loader/reload/utils.py": [
        ("get_tensor_load_numel", "weight_loader_numel")
    ],
    "model_executor/model_loader/reload/layerwise.py": [
        ("_get_original_loader", "__name__"),
        ("_layerwise_process", "loaded_weights"),
    ],
}


def names_in(function):
    for node in ast.walk(function):
        if isinstance(node, ast.Name | ast.Attribute | ast.Constant):
            yield getattr(node, {ast.Name: "id", ast.Attribute: "attr"}.get(type(node), "value"))


@pytest.mark.parametrize("version", VERSIONS)
def test_vllm_reads_each_name_that_we_set(version):
    for file, uses in READERS.items():
        tree = ast.parse((source_of(version) / "vllm" / file).read_text())
        functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
        for reader, name in uses:
            bodies = [each for each in functions if each.name == reader]
            assert any(name in names_in(each) for each in bodies), (file, reader, name)
