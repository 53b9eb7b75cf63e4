import os
from pathlib import Path

import pytest
from hypothesis import settings

from nemo_rl_moe.cluster.actors import open_cluster
from tests.rig import Rig
from tests.tiny_models import TinyModels

ROOT = Path(__file__).parent.parent
# Workers import the probes and the test rewards by name.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
# The lanes share the cores, and a thread that spins would hold up the one that it waits for.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Two lanes for `make test`. Only one ever holds eight ranks; the other takes whole runs and what needs no rank."""
    whole_runs = ("test_attach", "test_faults", "test_pretrained", "test_quickstart")
    for item in items:
        shares_ranks = "rig" in item.fixturenames and item.path.stem not in whole_runs
        item.add_marker(pytest.mark.xdist_group("ranks" if shares_ranks else "other"))


@pytest.fixture(scope="session")
def rig():
    """One guarded Ray with eight ranks, shared by every test of a lane that trains."""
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
