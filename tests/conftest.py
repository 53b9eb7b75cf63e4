import contextlib
import gc
import os
from pathlib import Path

import pytest
from hypothesis import settings

from nemo_rl_moe import redaction
from nemo_rl_moe.cluster.actors import open_cluster
from nemo_rl_moe.trainer import launch
from tests.support.rig import Rig
from tests.support.tiny_models import TinyModels

pytest_plugins = ["pytester", "tests.support.shares", "tests.support.skips"]

ROOT = Path(__file__).parent.parent
# Workers import the probes and the test rewards by name.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))

# At Python's default, scanning the libraries' objects for cycles takes a tenth of the time here.
gc.set_threshold(100_000)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


# Beside the eight idle ranks that other tests leave, these long runs take twice as long.
RUN_FIRST = ["test_benchmarks", "test_quickstart", "test_attach", "test_faults", "test_pretrained"]


def pytest_collection_modifyitems(items):
    places = {name: place for place, name in enumerate(RUN_FIRST)}
    items.sort(key=lambda item: places.get(item.path.stem, len(places)))


def pytest_runtest_setup(item):
    if item.path.is_relative_to(ROOT / "tests/unit") and "rig" in item.fixturenames:
        pytest.fail("Unit tests start no Ray. Move this one to tests/distributed.")


@pytest.fixture(autouse=True)
def _no_secrets_of_other_tests():
    redaction.forget()


@pytest.fixture(scope="session")
def rig():
    """One guarded Ray with eight ranks, four for an engine and two for a role, for all tests."""
    with open_cluster(8, "cpu", engine_ranks=4, role_ranks=[2]) as cluster:
        yield Rig(cluster, "cpu", 8, references_in_process=True)


@pytest.fixture
def shared_cluster(rig, monkeypatch):
    """Make commands and the Python API run on `rig`, where they would start a Ray of their own."""
    monkeypatch.setattr(launch, "cluster_for", lambda *_: contextlib.nullcontext(rig.cluster))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return TinyModels(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="session")
def outside_data():
    folder = os.environ.get("NEMO_RL_MOE_TEST_DATA")
    if not folder:
        pytest.skip("NEMO_RL_MOE_TEST_DATA is not set")
    if not Path(folder).is_dir():
        pytest.fail(f"NEMO_RL_MOE_TEST_DATA must name a folder with nemo-rl-more/ in it: {folder}")
    return Path(folder)


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(path)

    return write
