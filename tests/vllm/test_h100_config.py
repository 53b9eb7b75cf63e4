"""The config that the oldest and newest official vLLM build on an H100 from our arguments.

No engine starts. `tests/gpu/test_vllm.py` runs them on real GPUs.
"""

import dataclasses
import functools
import inspect
import json
import subprocess
from pathlib import Path

import pytest
from torch.multiprocessing.reductions import rebuild_cuda_tensor
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from nemo_rl_moe.config.catalog import shipped_recipes
from nemo_rl_moe.config.loading import read_recipe
from nemo_rl_moe.engines.vllm.backend import SLEEP_TAGS
from nemo_rl_moe.engines.vllm.install import PYTHON_VARIABLE, why_no_pipeline
from nemo_rl_moe.engines.vllm.memory import batch_limits
from nemo_rl_moe.engines.vllm.process import engine_arguments, environment, write_model_files
from nemo_rl_moe.models.families import families
from nemo_rl_moe.spec.policy_spec import PolicySpec
from nemo_rl_moe.spec.resolved import ResolvedConfig
from nemo_rl_moe.trainer.prepare import _hf_config
from nemo_rl_moe.types import RankInfo
from tests.support import official_vllm
from tests.support.rig import cfg
from tests.support.vllm import vllm_cfg

FLAGSHIP = "grpo-qwen3-30ba3b-4n8g-vllm"
SHIPPED = [
    name
    for name in shipped_recipes()
    if "n8g" in name and ResolvedConfig.of(read_recipe(name)).engine.name == "vLLM"
]
ENGINES = {name: (name, []) for name in SHIPPED} | {
    "again": (FLAGSHIP, []),
    "other model": (FLAGSHIP, ["policy.hf_config_overrides.num_hidden_layers=24"]),
    "replay": (FLAGSHIP, ["policy.router_replay.enabled=true"]),
    "experts": (FLAGSHIP, vllm_cfg(expert_parallel_size=8)),
    "fp8 with adapters": (FLAGSHIP, [*vllm_cfg(precision="fp8"), *cfg(peft__enabled=True)]),
    "stated": (FLAGSHIP, ["policy.generation.vllm_kwargs.max_num_seqs=96"]),
    "pipeline": (FLAGSHIP, vllm_cfg(pipeline_parallel_size=2)),
}


@functools.cache
def spec_of(name):
    resolved = ResolvedConfig.of(read_recipe(*ENGINES[name]))
    spec = PolicySpec.of(resolved, None, None, frozenset())
    return dataclasses.replace(spec, hf_config=_hf_config(resolved, resolved.source.config))


@pytest.fixture(scope="module", params=official_vllm.VERSIONS)
def found(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("h100")
    python = official_vllm.interpreter(request.param, "h100", folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_CACHE_ROOT", str(folder / "cache"))
        env = environment(spec_of(FLAGSHIP).engine, RankInfo(0, None, 1), python, on_cpu=False)
    asked = {}
    for name in ENGINES:
        files = write_model_files(spec := spec_of(name), env, tmp_path_factory.mktemp("scratch"))
        asked[name] = engine_arguments(spec, spec.engine) | files
    done = subprocess.run(
        [python, "-m", "tests.vllm.h100_probe"],
        cwd=Path(__file__).parents[2],
        env=env,
        input=json.dumps(asked),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads((folder / "found.json").read_text()) | {"python": python}


def test_its_limits_are_those_that_plan_assumes(found):
    for name in ENGINES.keys() - {"pipeline"}:
        engine = found["engines"][name]
        assert engine.get("limits") == list(batch_limits(spec_of(name).engine)), (name, engine)
        assert engine["sleeps"] == spec_of(name).engine.colocated
        assert engine["batches_in_flight"] == 2
        assert engine["returns_routes"] == spec_of(name).replays_routes
    assert found["engines"]["replay"]["returns_routes"]
    assert found["engines"][FLAGSHIP]["limits"] == [16384, 1024]
    assert found["engines"]["stated"]["limits"] == [16384, 96]


def test_a_second_start_finds_what_the_first_compiled(found):
    first, again, other = (found["engines"][name] for name in (FLAGSHIP, "again", "other model"))
    assert first["compile_key"] == again["compile_key"] != other["compile_key"]


def test_we_refuse_a_pipeline_just_where_vllm_does(found, monkeypatch):
    monkeypatch.setenv(PYTHON_VARIABLE, found["python"])
    error = found["engines"]["pipeline"].get("error")
    assert bool(why_no_pipeline(2)) == bool(error)
    assert not error or "pipeline parallelism with external_launcher" in error


def test_it_takes_our_sleep_tags_and_ipc_handle(found):
    assert found["sleep_tags"] == sorted(SLEEP_TAGS)
    assert found["ipc_arguments"] == list(inspect.signature(rebuild_cuda_tensor).parameters)
    assert {"storage_device", "storage_handle"} <= {*found["ipc_arguments"]}


def test_it_knows_the_architecture_of_every_family(found):
    types = {
        family.for_vllm.get("model_type", family.exported_type or name)
        for name, family in families().items()
    }
    assert {MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[each] for each in types} <= {*found["architectures"]}


def test_a_gpu_imports_nothing_that_is_for_cpus(found):
    names = {module.rpartition(".")[2] for module in found["modules"]}
    assert "weights" in names and not names & {"cpu_repairs", "routes"}
