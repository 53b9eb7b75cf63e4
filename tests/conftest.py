import os
from pathlib import Path

import pytest
from hypothesis import settings

from nemo_rl_moe.cluster.actors import open_cluster
from tests.support.rig import Rig
from tests.support.tiny_models import TinyModels

ROOT = Path(__file__).parent.parent
# Workers import the probes and the test rewards by name.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Long runs in lockstep go first: beside the eight idle ranks that later tests leave, they take twice as long."""
    first = ["test_benchmarks", "test_quickstart", "test_attach", "test_faults", "test_pretrained"]
    items.sort(
        key=lambda item: first.index(item.path.stem) if item.path.stem in first else len(first)
    )


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not os.environ.get("NEMO_RL_MOE_TEST_SLOW"):
        pytest.skip("NEMO_RL_MOE_TEST_SLOW is not set")


@pytest.fixture(scope="session")
def rig():
    """One guarded Ray with eight ranks, shared by every test that trains."""
    with open_cluster(8, "cpu") as cluster:
        yield Rig(cluster, "cpu", 8)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return TinyModels(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="session")
def outside_data():
    folder = os.environ.get("NEMO_RL_MOE_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("NEMO_RL_MOE_TEST_DATA does not name a folder that holds nemo-rl/ and gsm8k/")
    return Path(folder)


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(path)

    return write
