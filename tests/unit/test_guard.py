"""The guard's refusals, with `ray.init` mocked."""

import os
import stat
import tempfile
from pathlib import Path
from unittest import mock

import pytest

from nemo_rl_moe.cluster import guard
from nemo_rl_moe.errors import RunError


@pytest.fixture
def ray(monkeypatch):
    ray = guard.guarded_ray()
    monkeypatch.setattr(ray, "init", mock.Mock())
    monkeypatch.setattr(ray, "shutdown", mock.Mock())
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    return ray


def test_ray_starts_on_loopback_without_its_api_server_in_a_private_short_folder(
    ray, monkeypatch, tmp_path
):
    services, real = ray._private.services, ray._private.services.start_api_server

    def init(**_):
        assert services.start_api_server is not real, "the API server would start"

    ray.init.side_effect = init
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / ("long" * 20)))
    with guard.embedded_ray(cpus=3, gpus=0) as folder:
        asked = ray.init.call_args.kwargs
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert (asked["address"], asked["_node_ip_address"]) == ("local", "127.0.0.1")
    assert asked["include_dashboard"] is False
    assert (asked["resources"], asked["num_cpus"], asked["num_gpus"]) == ({"TPU": 0}, 3, 0)
    assert Path(asked["_temp_dir"]).parent == folder
    assert len(asked["_temp_dir"]) <= 40
    assert len(os.environ["RAY_AUTH_TOKEN"]) == 64
    assert services.start_api_server is real
    assert not folder.exists()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (
            lambda patch, ray: patch.setattr(
                ray._private.ray_constants, "ENABLE_RAY_CLUSTER", True
            ),
            "imported before",
        ),
        (
            lambda patch, ray: patch.delattr(ray._private.services, "start_api_server"),
            "cannot be kept from",
        ),
        (lambda patch, ray: patch.setattr(ray, "is_initialized", lambda: True), "already running"),
    ],
)
def test_the_guard_refuses_where_it_could_not_hold(ray, monkeypatch, fault, message):
    fault(monkeypatch, ray)
    with pytest.raises(RunError, match=message), guard.embedded_ray(1, 0):
        pass
    ray.init.assert_not_called()
