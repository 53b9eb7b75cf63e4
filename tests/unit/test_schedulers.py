"""The Slurm script against stand-ins that record their calls, and the RayJob against `check`."""

import re
import signal
import subprocess
import time

import pytest
import yaml

from nemo_rl_moe.config import load_recipe
from tests.conftest import ROOT
from tests.support.rig import findings

STAND_INS = {
    "scontrol": "printf 'one\\ntwo\\nthree\\n'",
    "srun": 'shift 3; exec "$@"',
    "ray": 'if [ "$1" = start ]; then exec sleep 60; fi; grep -q "^ray start .*--head" "$RECORD"',
    "nemo-rl-moe": """
        [ "$1" = check ] && exit "${CHECK_STATUS:-0}"
        until [ "$(grep -c '^ray start' "$RECORD")" = 3 ]; do sleep 0.05; done
        trap 'sleep 0.3; echo saved >> "$RECORD"; exit 0' TERM
        while [ -z "${TRAIN_STATUS:-}" ]; do echo waiting >> "$RECORD"; sleep 0.05; done
        exit "$TRAIN_STATUS"
    """,
}


@pytest.fixture
def submit(tmp_path):
    for name, body in STAND_INS.items():
        record = f'echo "{name} $* | ${{RAY_AUTH_MODE:-}} ${{RAY_AUTH_TOKEN:-}}" >> "$RECORD"'
        (tmp_path / name).write_text(f"#!/bin/bash\n{record}\n{body}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "record").touch()

    def submit(**more):
        env = {"PATH": f"{tmp_path}:/usr/bin:/bin", "RECORD": str(tmp_path / "record"), **more}
        env |= {"SLURM_JOB_NODELIST": "nodes", "SLURM_GPUS_ON_NODE": "8"}
        job = subprocess.Popen(
            [ROOT / "tools/slurm.sbatch", "my.yaml", "grpo.seed=1"], env=env, stdout=subprocess.PIPE
        )
        return job, (tmp_path / "record").read_text

    return submit


def test_the_script_starts_a_node_each_with_one_secret_token_and_returns_the_runs_status(submit):
    job, record = submit(TRAIN_STATUS="1")
    job.communicate(timeout=30)  # ends only once the stand-in daemons have closed the pipe
    assert job.returncode == 1
    calls = dict(line.split(" | ") for line in record().splitlines())
    assert sorted(call for call in calls if call.startswith("srun")) == [
        f"srun --nodes=1 --ntasks=1 --nodelist={node} ray start --block --num-gpus=8 {role}"
        for node, role in [
            ("one", "--head --port=6379 --include-dashboard=false"),
            ("three", "--address=one:6379"),
            ("two", "--address=one:6379"),
        ]
    ]
    train = (
        "nemo-rl-moe train my.yaml grpo.seed=1 "
        "cluster.num_nodes=3 cluster.gpus_per_node=8 cluster.address=one:6379"
    )
    assert re.fullmatch("token [0-9a-f]{64}", calls[train])
    assert {auth for call, auth in calls.items() if call.startswith("ray")} == {calls[train]}
    assert not any(calls[train][6:] in call for call in calls)


def test_the_time_limits_signal_reaches_the_driver_and_the_script_waits_for_its_save(submit):
    job, record = submit()
    while "waiting" not in record():
        time.sleep(0.05)
    job.send_signal(signal.SIGTERM)
    assert job.wait(30) == 0
    assert record().endswith("saved\n")
    job.communicate(timeout=30)


def test_a_refused_recipe_starts_no_ray(submit):
    job, record = submit(CHECK_STATUS="2")
    job.communicate(timeout=30)
    assert job.returncode == 2
    assert "srun" not in record()


def test_the_rayjob_has_tokens_on_and_room_for_a_recipe_that_passes():
    job = yaml.safe_load((ROOT / "tools/rayjob.yaml").read_text())["spec"]
    _, _, name, *overrides = job["entrypoint"].split()
    (workers,) = job["rayClusterSpec"]["workerGroupSpecs"]
    cluster = load_recipe(name, overrides)["cluster"]
    gpus = workers["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"]
    assert findings(name, *overrides) == []
    assert (workers["replicas"], gpus) == (cluster["num_nodes"], cluster["gpus_per_node"])
    assert job["rayClusterSpec"]["authOptions"] == {"mode": "token"}
