"""Killed drivers, full disks, signals, and ranks that fail, die or stop."""

import os
import resource
import signal

import psutil
import pytest

from nemo_rl_moe.errors import RunError
from nemo_rl_moe.spec.layout import Layout
from tests.support import probes
from tests.support.asynchrony import ahead
from tests.support.rig import apart
from tests.support.runs import Driver, Interfering, Run, assert_close

EP2 = Layout(2, ep=2)
ENDLESS = ["grpo.max_num_steps=9999", "checkpointing.save_period=9999"]


@pytest.mark.parametrize("kills", [1, pytest.param(4, marks=pytest.mark.slow)])
def test_sigkill_at_each_stage_of_a_save_loses_no_checkpoint(rig, tmp_path, kills):
    more = ["grpo.max_num_steps=6", "checkpointing.keep_top_k=1"]
    run = Run(rig, tmp_path / "run", *more)
    for stage, step, whole in [
        ("shards", 2, 1),
        ("manifest", 3, 2),
        ("rename", 4, 3),
        ("prune", 5, 5),
    ][:kills]:
        driver = Driver(
            tmp_path, [stage, str(step), *run.arguments()], "tests.support.dying_driver"
        )
        assert driver.watch() == -signal.SIGKILL, driver.said
        assert driver.left_behind(patience=10) == []
        with_manifest = [path.parent.name for path in tmp_path.glob("run/*/step_*/manifest.json")]
        assert [name for name in with_manifest if "unfinished" not in name] == [f"step_{whole}"]
        assert run.tensors(whole)
    unbroken = Run(rig, tmp_path / "unbroken", *more).train()
    assert run.train().metrics() == unbroken.metrics()
    assert run.saved() == ["step_6"]
    assert_close(run.tensors(6), unbroken.tensors(6), atol=0)


@pytest.mark.slow
def test_sigkill_in_a_background_save_of_an_asynchronous_run_loses_no_rollout(rig, tmp_path):
    more = [*ahead(), *apart(1), "checkpointing.async_save=true"]
    run = Run(rig, tmp_path / "run", *more)
    driver = Driver(tmp_path, ["manifest", "3", *run.arguments()], "tests.support.dying_driver")
    assert driver.watch() == -signal.SIGKILL, driver.said
    assert driver.left_behind(patience=10) == []
    assert run.saved() == ["step_1", "step_2", "step_3.unfinished"]
    unbroken = Run(rig, tmp_path / "unbroken", *more).train()
    assert run.train().metrics() == unbroken.metrics()
    assert_close(run.tensors(4), unbroken.tensors(4), atol=0)


@pytest.mark.rotating
def test_a_signal_saves_at_the_steps_end_and_a_second_one_aborts(rig, tmp_path):
    run = Run(rig, tmp_path / "run", *ENDLESS)
    # Ctrl-C in a terminal reaches the whole process group.
    for send in (
        lambda pid: os.kill(pid, signal.SIGTERM),
        lambda pid: os.killpg(pid, signal.SIGINT),
    ):
        driver = Driver(tmp_path, run.arguments())
        driver.watch(until="grad norm")
        send(driver.process.pid)
        assert driver.watch() == 0, driver.said
        assert (
            f"Run the same command again to resume after step {len(run.metrics())}." in driver.said
        )
        assert driver.left_behind() == []
    saved, steps = run.saved(), len(run.metrics())
    assert len(saved) == 2
    assert (
        run.metrics()
        == Run(rig, tmp_path / "unbroken", *ENDLESS).train(f"grpo.max_num_steps={steps}").metrics()
    )

    driver = Driver(tmp_path, run.arguments("grpo.num_prompts_per_step=60"))
    driver.watch(until="grad norm")
    driver.process.send_signal(signal.SIGINT)
    driver.watch(until="Send it again to abort")
    driver.process.send_signal(signal.SIGINT)
    assert driver.watch() == 1, driver.said
    assert "Aborted" in driver.said
    assert "Traceback" not in driver.said
    assert (run.saved(), driver.left_behind()) == (saved, [])


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("SIGKILL", "died during"),
        pytest.param("SIGSTOP", "stopped answering during", marks=pytest.mark.slow),
    ],
)
def test_a_killed_or_stopped_rank_ends_the_run_with_its_name(rig, tmp_path, how, message):
    run = Run(rig, tmp_path / "run", "grpo.max_num_steps=9999", "cluster.rank_timeout_seconds=3")
    driver = Driver(tmp_path, run.arguments(layout=EP2))
    driver.watch(until="Saved")
    next(p for p in driver.seen if p.is_running() and p.name().startswith("ray::Host")).send_signal(
        getattr(signal, how)
    )
    assert driver.process.wait(30) == 1
    assert any(f"error: Rank {rank} {message}" in driver.said for rank in (0, 1)), driver.said
    assert "Run the same command again to resume" in driver.said
    assert driver.left_behind() == []
    assert run.tensors(1)


@pytest.fixture(scope="module")
def unbroken(rig, tmp_path_factory):
    return Run(rig, tmp_path_factory.mktemp("unbroken")).train(layout=EP2)


def watching(processes, action):
    def act(ranks):
        processes.extend(map(psutil.Process, ranks.call(probes.pid, [()] * 2)))
        action(ranks)

    return act


@pytest.mark.rotating
def test_a_full_disk_spares_the_earlier_checkpoint(rig, tmp_path, unbroken):
    run, processes = Run(rig, tmp_path), []
    fill = watching(
        processes,
        lambda ranks: ranks.call(probes.limit_file_size, [(resource.RLIM_INFINITY,), (99_999,)]),
    )
    with pytest.raises(
        RunError, match=r"(?s)Rank 1 failed during save: .*too large.*resume after step 2"
    ):
        run.train(layout=EP2, cluster=Interfering(rig.cluster, "save", 3, fill))
    assert run.saved() == ["step_1", "step_2"]
    assert psutil.wait_procs(processes, timeout=30)[1] == []
    assert run.train(layout=EP2).metrics() == unbroken.metrics()


@pytest.mark.rotating(core=["raising"])
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (
            lambda ranks: ranks.call(probes.fail, [(1, "raise")] * 2),
            "Rank 1 failed during fail: ValueError: the planted",
        ),
        (
            lambda ranks: ranks.call(probes.fail, [(1, "SIGSTOP")] * 2),
            "Rank 1 stopped answering during fail",
        ),
    ],
    ids=["raising", "stopped"],
)
def test_with_max_restarts_the_run_recovers_by_itself(
    rig, tmp_path, unbroken, capsys, fault, cause
):
    run, processes = (
        Run(rig, tmp_path, "cluster.max_restarts=1", "cluster.rank_timeout_seconds=3"),
        [],
    )
    run.train(
        "checkpointing.save_period=2",
        layout=EP2,
        cluster=Interfering(rig.cluster, "train", 4, watching(processes, fault)),
    )
    assert cause in capsys.readouterr().out
    assert cause in (tmp_path / "failure.txt").read_text()
    assert run.metrics() == unbroken.metrics()
    assert_close(run.tensors(4), unbroken.tensors(4), atol=0)
    assert psutil.wait_procs(processes, timeout=30)[1] == []


@pytest.mark.rotating
def test_a_phase_that_never_ends_meets_its_deadline(rig):
    rig.policy(layout=Layout(2))  # so that importing torch does not count against the deadline
    policy = rig.policy("cluster.phase_timeout_seconds=4", layout=Layout(2))
    with pytest.raises(RunError, match=r"Ranks \[1\] did not finish stay_busy in 4 s"):
        policy.each(probes.stay_busy, 1)
