"""The jobs that `launch` prints. A Slurm script runs among stand-ins that record their calls."""

import contextlib
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import time
from pathlib import Path

import kubernetes_validate
import pytest
import yaml
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from nemo_rl_moe.checkpoint.manifest import RECIPE
from nemo_rl_moe.config.catalog import shipped_recipes
from nemo_rl_moe.config.loading import read_recipe
from nemo_rl_moe.jobs import images, kuberay, slurm
from nemo_rl_moe.jobs.job import ClusterJob
from nemo_rl_moe.metrics.log import recipe_text
from nemo_rl_moe.spec.resolved import ResolvedConfig
from tests.support.commands import run
from tests.support.rig import findings

FLAGSHIP, IMAGE = "grpo-qwen3-30ba3b-4n8g-vllm", "registry.example/rl:1"
SECRET = "s3cr3t-Value-0123456789"
SAVE_BY = "checkpointing.checkpoint_must_save_by=00:03:00:00"
HOSTILE = [
    "logger.wandb.name=a $(touch made) `touch made` \"b\" 'c' ; & * $HOME $$ \\",
    "logger.wandb.notes=one\r\n#PBS -l nodes=9\n#SBATCH --nodes=9\x1b[2J \u2019é",
]

# Each call becomes one line of hexadecimal words: the program, Ray's token, and the arguments.
RECORD = r"""
words=$(printf '%s\0' "${0##*/}" "${RAY_AUTH_TOKEN:-}" "$@" | od -An -v -tx1 | tr -d ' \n')
echo "$words" >> "$STATE/calls"
"""
STAND_INS = {
    "scontrol": 'if [ "$1" = show ]; then printf "%s\\n" $SLURM_JOB_NODELIST; fi',
    "srun": 'while [[ $1 = --* ]]; do shift; done; exec "$@"',
    "sleep": "exec /bin/sleep 0.02",
    "ray": """
        case "$1 $2" in
          "start --head") touch "$STATE/head" ;;
          "start --block") touch "$STATE/worker"; exec /bin/sleep "${WORKER_SECONDS:-60}" ;;
          *) test -e "$STATE/head" ;;
        esac
    """,
    "nemo-rl-moe": """
        echo "$(ulimit -Sn) $HF_HUB_OFFLINE" > "$STATE/driver"
        echo "${PYTHONPATH:-}" > "$STATE/python_path"
        save() { /bin/sleep 0.2; mkdir -p "${SAVES:-$STATE/saved}"; exit "${LAST_STATUS:-0}"; }
        trap '[ -n "${HANGS:-}" ] || save' TERM
        until [ -e "$STATE/worker" ] || [ "$SLURM_JOB_NODELIST" = one ]; do sleep; done
        touch "$STATE/training"
        while [ -z "${STATUS:-}" ]; do sleep; done
        exit "$STATUS"
    """,
}


@pytest.fixture(autouse=True)
def work(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    for name in (*slurm._OTHER_CACHES, *kuberay.tuning_variables()):
        monkeypatch.delenv(name, raising=False)
    return tmp_path / "work"


def launch(on, *arguments, recipe=FLAGSHIP, status=0):
    return run("launch", recipe, "--on", on, "--image", IMAGE, *arguments, status=status)


def rayjob(*arguments, **options):
    return yaml.safe_load(launch("kuberay", *arguments, **options).stdout)


def command_of(document):
    """The entrypoint, without the shell that copies its output."""
    return shlex.split(document["spec"]["entrypoint"])[4:]


def mounted(script):
    values = script.partition("\n# The three functions")[0]
    return words_after("bash", f"{values}\nprintf '%s\\0' \"${{shared_folders[@]}}\"")


def pods(document):
    cluster = document["spec"]["rayClusterSpec"]
    return [group["template"] for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"])]


class Allocation:
    """A script's run. Its PATH has the stand-ins and a few plain tools, so no real Ray is found."""

    def __init__(self, state, script, env):
        self.state = state
        for name, body in STAND_INS.items():
            (state / name).write_text(f"#!/bin/bash\n{'' if name == 'sleep' else RECORD}\n{body}\n")
            (state / name).chmod(0o755)
        for tool in ("bash", "mkdir", "od", "printenv", "rm", "touch", "tr", "xargs", "kill"):
            (state / tool).symlink_to(shutil.which(tool))
        # An installation in the image's place would put its own `ray` first.
        (state / "job.sh").write_text(script.replace("/opt/nemo-rl-moe/", f"{state}/"))
        (state / "calls").touch()
        ours = {"PATH": str(state), "STATE": str(state), "SLURM_JOB_ID": "7"}
        self.process = subprocess.Popen(
            ["bash", state / "job.sh"],
            env={**ours, "SLURM_JOB_NODELIST": "one two three four", **env},
            stderr=(state / "stderr").open("w"),
            start_new_session=True,
        )

    def wait(self):
        return self.process.wait(60)

    def near_the_time_limit(self):
        while not (self.state / "training").exists():
            assert self.process.poll() is None, self.said
            time.sleep(0.02)
        self.process.send_signal(signal.SIGUSR1)

    @property
    def said(self):
        return (self.state / "stderr").read_text()

    def records(self):
        lines = (self.state / "calls").read_text().split()
        return [bytes.fromhex(line).decode().split("\0")[:-1] for line in lines]

    def calls(self, program):
        return [arguments for name, _, *arguments in self.records() if name == program]


@pytest.fixture
def sbatch(tmp_path):
    started = []

    def sbatch(script, **env):
        (state := tmp_path / f"state{len(started)}").mkdir()
        started.append(Allocation(state, script, env))
        return started[-1]

    yield sbatch
    for each in started:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(each.process.pid, signal.SIGKILL)


def test_slurm_starts_ray_in_containers_on_the_recipes_nodes(sbatch, work, tmp_path):
    script = launch("slurm", *HOSTILE, "--time=1-12:00:00").stdout
    directives = re.findall(r"^#(?:SBATCH|PBS) (.*)", script, re.M)
    assert {"--nodes=4", "--gpus-per-node=8", "--time=1-12:00:00", "--requeue"} <= set(directives)
    assert not any("nodes=9" in each for each in directives)
    job = sbatch(script, STATUS="1")
    assert job.wait() == 1, job.said

    workers, head = sorted(job.calls("srun"), reverse=True)
    assert head[:3] == ["--nodes=1", "--ntasks=1", "--nodelist=one"]
    assert workers[:3] == ["--nodes=3", "--ntasks=3", "--exclude=one"]
    mounts = f"--container-mounts={tmp_path}/hub:{tmp_path}/hub,{work}:{work}"
    for call in (head, workers):
        assert {"--container-image=registry.example#rl:1", mounts} <= set(call)
        assert f"--container-workdir={work}" in call
    assert [call for call in job.calls("ray") if call[0] == "start"] == [
        ["start", "--head", "--port=6379", "--num-gpus=8", "--include-dashboard=false"],
        ["start", "--block", "--address=one:6379", "--num-gpus=8"],
    ]
    ((command, recipe, *overrides),) = job.calls("nemo-rl-moe")
    assert (command, recipe, overrides[:2]) == ("train", FLAGSHIP, HOSTILE)
    assert {"checkpointing.enabled=true", "cluster.address=one:6379"} <= set(overrides)
    assert findings(recipe, *overrides, level="error") == []
    hard = int(subprocess.check_output(["bash", "-c", "ulimit -Hn"]))
    assert (job.state / "driver").read_text().split() == [str(min(hard, 65535)), "1"]

    (token,) = {token for _, token, *_ in job.records()}
    assert re.fullmatch("[0-9a-f]{64}", token)
    assert token not in script + str([arguments for _, _, *arguments in job.records()])
    assert ["requeue", "7"] not in job.calls("scontrol")
    assert list(work.iterdir()) == []


def test_before_the_time_limit_the_driver_saves_and_the_job_is_requeued(sbatch, work):
    job = sbatch(launch("slurm").stdout)
    job.near_the_time_limit()
    assert job.wait() == 0, job.said
    assert (job.state / "saved").exists()
    assert job.records()[-1][2:] == ["requeue", "7"]
    assert list(work.glob(".stop*")) == []


def test_a_step_that_outlasts_the_time_left_is_requeued_too(sbatch):
    script = launch("slurm").stdout.replace("save_seconds=900", "save_seconds=60")
    job = sbatch(script, HANGS="1")
    job.near_the_time_limit()
    assert job.wait() == 0
    assert "did not end in time" in job.said
    assert ["requeue", "7"] in job.calls("scontrol")


def test_requeues_come_to_an_end(sbatch):
    job = sbatch(launch("slurm").stdout, SLURM_RESTART_COUNT="100")
    job.near_the_time_limit()
    assert job.wait() == 1
    assert ["requeue", "7"] not in job.calls("scontrol")


def test_a_lost_worker_ends_the_job(sbatch):
    job = sbatch(launch("slurm").stdout, WORKER_SECONDS="0")
    assert job.wait() == 1
    assert "Ray has ended on a worker node" in job.said


def test_a_supervised_run_on_one_node_without_gpus_ends_without_a_requeue(sbatch):
    script = launch("slurm", recipe="quickstart-sft").stdout
    assert "#SBATCH --gpus" not in script
    job = sbatch(script, SLURM_JOB_NODELIST="one", STATUS="0")
    assert job.wait() == 0, job.said
    assert len(job.calls("srun")) == len(job.calls("scontrol")) == 1
    assert job.calls("nemo-rl-moe")[0][:2] == ["train", "quickstart-sft"]


def test_shellcheck_finds_nothing():
    if not shutil.which("shellcheck"):
        pytest.skip("needs shellcheck")
    script = launch("slurm", *HOSTILE, "logger.wandb.tags=[a,b]").stdout
    done = subprocess.run(["shellcheck", "-"], input=script, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_the_folders_of_the_users_own_files_are_mounted(tmp_path, write, work, sbatch, monkeypatch):
    write("data/rows.jsonl", '{"input": "123=", "output": "321"}\n')
    write("code/mine.py", "def reward(prompt, completion, row):\n    return 1.0\n")
    parent = write("parents/parent.yaml", "defaults: quickstart-own-reward\ngrpo: {seed: 1}\n")
    recipe = write("recipes/mine.yaml", f"defaults: {parent}\n")
    for name in ("extra", "linked"):
        (tmp_path / name).mkdir()
    (work / "logs").symlink_to(tmp_path / "linked")
    monkeypatch.setenv("SCRATCH", str(tmp_path / "scratch"))
    arguments = [
        "data.train.dataset_name=ResponseDataset",
        f"data.train.data_path={tmp_path}/data/rows.jsonl",
        f"data.train.rewards=[{{function: '{tmp_path}/code/mine.py:reward'}}]",
        "checkpointing.checkpoint_dir=${oc.env:SCRATCH}/saved",
        "logger.log_dir=logs/run",
        f"--mount={tmp_path}/extra",
    ]
    script = launch("slurm", *arguments, recipe=recipe).stdout
    assert "scratch" not in script
    job = sbatch(script, SLURM_JOB_NODELIST="one", STATUS="0", SCRATCH=str(tmp_path / "scratch"))
    assert job.wait() == 0, job.said
    (mounts,) = (each for each in job.calls("srun")[0] if each.startswith("--container-mounts="))
    folders = {Path(pair.partition(":")[2]).relative_to(tmp_path) for pair in mounts.split(",")}
    expected = "code data extra hub linked/run parents recipes scratch/saved work"
    assert sorted(map(str, folders)) == expected.split()


def test_the_rayjob_has_the_recipes_nodes_and_what_nccl_needs():
    document = rayjob("--claim=ours:/mnt/rl", "--rdma=rdma/ib=8", "--time=4:00:00")
    cluster = document["spec"]["rayClusterSpec"]
    (workers,) = cluster["workerGroupSpecs"]
    assert workers["replicas"] == workers["minReplicas"] == workers["maxReplicas"] == 4
    assert cluster["authOptions"] == {"mode": "token"}
    assert document["spec"]["backoffLimit"] > 0
    (container,) = workers["template"]["spec"]["containers"]
    assert container["resources"]["limits"] == {"nvidia.com/gpu": 8, "rdma/ib": 8}
    planned = json.loads(run("plan", FLAGSHIP, "--json").stdout)["host_bytes"] / 2**30
    assert planned < int(container["resources"]["requests"]["memory"][:-2]) < 1.3 * planned
    assert container["securityContext"]["capabilities"]["add"] == ["IPC_LOCK"]
    for pod in pods(document):
        (container,) = pod["spec"]["containers"]
        volumes = {volume.pop("name"): volume for volume in pod["spec"]["volumes"]}
        assert {each["mountPath"]: volumes[each["name"]] for each in container["volumeMounts"]} == {
            "/mnt/rl": {"persistentVolumeClaim": {"claimName": "ours"}},
            "/dev/shm": {"emptyDir": {"medium": "Memory"}},
        }
        assert (container["image"], container["workingDir"]) == (IMAGE, "/mnt/rl")
    _, _, recipe, *overrides = command_of(document)
    assert findings(recipe, *overrides, level="error") == []
    saving = read_recipe(recipe, overrides).settings["checkpointing"]
    assert (saving["enabled"], saving["checkpoint_must_save_by"]) == (True, "00:03:45:00")


def test_the_pods_follow_kubernetes_published_schema():
    def validate(template):
        document = {"apiVersion": "v1", "kind": "PodTemplate", "metadata": {"name": "pod"}}
        kubernetes_validate.validate(document | {"template": template}, "1.33", strict=True)

    head, worker = pods(rayjob())
    validate(head)
    validate(worker)
    worker["spec"]["containers"][0]["workingdir"] = "/"
    with pytest.raises(kubernetes_validate.ValidationError):
        validate(worker)


@pytest.mark.parametrize("name", ["2 Runs.yaml", "é.yaml", f"{'long-' * 20}.yaml"])
def test_a_jobs_name_is_a_short_dns_label_that_differs_with_its_overrides(write, name):
    write(f"work/{name}", "defaults: quickstart\n")
    first, second = (rayjob(f"grpo.seed={n}", recipe=name)["metadata"]["name"] for n in (1, 2))
    assert re.fullmatch("[a-z]([a-z0-9-]{0,45}[a-z0-9])?", first)
    assert first != second


def test_a_fetch_holds_no_gpu_and_a_rehearsal_two_nodes():
    fetch = rayjob("--run=fetch")
    (head,) = pods(fetch)
    assert command_of(fetch) == ["nemo-rl-moe", "fetch", FLAGSHIP, "checkpointing.enabled=true"]
    assert {"name": "HF_HUB_OFFLINE", "value": "0"} in head["spec"]["containers"][0]["env"]
    assert "gpu" not in json.dumps(head)
    script = launch("slurm", "--run=rehearse").stdout
    assert "#SBATCH --nodes=2\n" in script
    assert "#SBATCH --no-requeue\n" in script
    assert " ".join(command_of(rayjob("--run=rehearse"))).startswith(
        f"nemo-rl-moe rehearse --device cuda {FLAGSHIP}"
    )


@pytest.mark.rotating(core=["quickstart", "grpo-qwen3-235b-32n8g-async-1off"])
@pytest.mark.parametrize("name", shipped_recipes())
def test_every_shipped_recipe_gets_a_job_on_its_own_cluster(name):
    cluster = read_recipe(name).settings["cluster"]
    on_ray = ["cluster.in_process=false"] if cluster["in_process"] else []
    script = launch("slurm", *on_ray, recipe=name).stdout
    assert f"#SBATCH --nodes={cluster['num_nodes']}\n" in script
    (workers,) = rayjob(*on_ray, recipe=name)["spec"]["rayClusterSpec"]["workerGroupSpecs"]
    assert workers["replicas"] == cluster["num_nodes"]


def test_checkpoints_stay_off_where_the_user_says_so():
    result = launch("slurm", "checkpointing.enabled=false")
    assert "all its work is lost" in result.stderr
    assert "give checkpointing.enabled=true" in result.stderr
    assert "enabled=true" not in result.stdout
    assert "#SBATCH --no-requeue\n" in result.stdout


@pytest.mark.parametrize("on", ["slurm", "kuberay"])
@pytest.mark.parametrize(
    ("override", "variable"),
    [
        (f"policy.megatron_cfg.env_vars.MY_TOKEN={SECRET}", "MY_TOKEN"),
        (f"policy.megatron_cfg.env_vars={{A: b, MY_TOKEN: {SECRET}}}", "MY_TOKEN"),
        (f"policy.megatron_cfg.env_vars.PROXY=http://me:{SECRET}@proxy.example", "PROXY"),
        (f"logger.wandb.notes=with {SECRET}x", "EXPORTED_API_KEY"),
        ("logger.wandb.notes=${oc.env:EXPORTED_API_KEY}", "EXPORTED_API_KEY"),
    ],
)
def test_no_secret_is_written_into_a_job(monkeypatch, on, override, variable):
    value = {"EXPORTED_API_KEY": f"{SECRET}x", "PROXY": override.partition("=")[2]}
    if variable == "EXPORTED_API_KEY":
        monkeypatch.setenv(variable, value[variable])
    result = launch(on, override)
    assert SECRET not in result.output
    assert variable in result.stderr
    if on == "slurm":
        assert f"variables=({variable})" in result.stdout
        return
    document = yaml.safe_load(result.stdout)
    reference = {"secretKeyRef": {"name": "nemo-rl-moe", "key": variable, "optional": False}}
    head = pods(document)[0]["spec"]["containers"][0]
    assert {"name": variable, "valueFrom": reference} in head["env"]
    monkeypatch.setenv(variable, value.get(variable, SECRET))
    in_the_job = command_of(document)[3]
    assert read_recipe(FLAGSHIP, [in_the_job]).values == read_recipe(FLAGSHIP, [override]).values


def test_a_job_without_its_secret_starts_nothing(sbatch):
    job = sbatch(launch("slurm", f"policy.megatron_cfg.env_vars.MY_TOKEN={SECRET}").stdout)
    assert job.wait() == 2
    assert "needs the environment variable MY_TOKEN" in job.said
    assert job.records() == []


def test_a_secret_that_has_no_variable_is_refused(write):
    content = f"defaults: quickstart\npolicy: {{megatron_cfg: {{env_vars: {{TOKEN: {SECRET}}}}}}}\n"
    recipe = write("mine.yaml", content)
    assert SECRET not in launch("slurm", recipe=recipe).output
    result = launch("slurm", f"logger.wandb.notes={SECRET}", recipe=recipe, status=2)
    assert "holds a secret" in result.stderr
    assert SECRET not in result.output


@pytest.mark.parametrize(
    ("on", "arguments", "message"),
    [
        ("slurm", ["cluster.gpus_per_node=3"], "expert_model_parallel_size"),
        ("kuberay", ["grpo.max_num_step=1"], "Did you mean"),
        ("slurm", ["cluster.address=auto"], "starts its own Ray"),
        ("slurm", ["--time=90"], "Write it like 4:00:00"),
        ("slurm", ["--time=0:20:00"], "too short"),
        ("slurm", ["--image=a b"], "--image must be"),
        ("slurm", [f"--image=docker://me:{SECRET}@registry.example/rl"], "without a password"),
        ("slurm", ["--claim=ours"], "--claim has no effect"),
        ("slurm", ["--run=fetch"], "login node"),
        ("slurm", ["logger.log_dir=/a,b"], "cannot be mounted"),
        ("slurm", ["logger.wandb.name=a \udcff"], "not UTF-8"),
        ("kuberay", ["--mount=."], "--mount has no effect"),
        ("kuberay", ["--claim=A B"], "is not NAME"),
        ("kuberay", ["--rdma=ib"], "is not RESOURCE=COUNT"),
        ("kuberay", ["logger.log_dir=../logs"], "would be lost with the pod"),
        ("kuberay", ["--time=4:00:00", "checkpointing.enabled=false"], "without checkpoints"),
        ("kuberay", ["--time=1:00:00", "--run=fetch"], "no effect on KubeRay with --run fetch"),
        ("kuberay", ["--time=4:00:00", SAVE_BY], "Give only one"),
        ("slurm", [SAVE_BY], "checkpoint_must_save_by=null"),
        ("slurm", ["--image=/my images/é.sqsh"], "with no space"),
        ("slurm", [f"--image=me:{SECRET}@registry.example#rl:1"], "without a password"),
        ("kuberay", [f"--image=me:{SECRET}@registry.example/rl:1"], "without a password"),
        ("kuberay", ["--image=/x.sqsh"], "which Kubernetes needs"),
        ("kuberay", ["--image=x.sqsh"], "which Kubernetes needs"),
        ("kuberay", ["--image=registry.example#rl:1"], "which Kubernetes needs"),
        ("kuberay", ["--rdma=nvidia.com/gpu=1"], "names GPUs"),
        ("kuberay", ["--claim=c:/opt"], "hide the image's"),
        ("kuberay", ["--claim=c:/usr"], "hide the image's"),
        ("slurm", ["checkpointing.checkpoint_dir=/opt"], "hide the image's"),
        *(("slurm", [f"logger.log_dir='/a{c}b'"], "Pyxis takes no") for c in ' \n"$`\\'),
        ("slurm", ["--gpu=h101"], "is not known"),
        ("slurm", ["--run=rehearse", "--resume-changed"], "needs a job that trains"),
        ("slurm", ["logger.log_dir=${oc.env:SLURM_NO_SUCH}"], "any value"),
        ("kuberay", ["policy.model_name=/elsewhere/model"], "neither a folder"),
    ],
)
def test_bad_input_prints_no_job(on, arguments, message):
    result = launch(on, *arguments, status=2)
    assert message in result.stderr
    assert result.stdout == ""
    assert SECRET not in result.stderr


@pytest.mark.parametrize("on", ["slurm", "kuberay"])
def test_a_file_that_turns_checkpoints_off_gets_a_warning_at_its_line(write, on):
    write("work/off.yaml", "defaults: quickstart\ncheckpointing:\n  enabled: false\n")
    said = launch(on, recipe="off.yaml").stderr
    assert "off.yaml:3" in said
    assert "all its work is lost" in said


@pytest.mark.parametrize("on", ["slurm", "kuberay"])
def test_a_job_continues_only_its_own_experiment(work, on):
    claim = [f"--claim=ours:{work}"] if on == "kuberay" else []
    schedule = "policy.megatron_cfg.scheduler.lr_decay_iters=${grpo.max_num_steps}"
    same = [*claim, "grpo.max_num_steps=70", schedule]
    folder = work / "logs" / FLAGSHIP / "checkpoints"
    said = launch(on, *claim).stderr
    assert f"saves checkpoints in {folder}." in said
    assert "each other's" not in said
    assert "each other's" in launch(on, *claim, "grpo.seed=2").stderr

    added = ["checkpointing.enabled=true", "cluster.address=one:6379"]
    for step in (9, 10):
        (folder / f"step_{step}").mkdir(parents=True)
        text = recipe_text(read_recipe(FLAGSHIP, [*same[-2:], *added]).shown)
        (folder / f"step_{step}" / RECIPE).write_text(text)
    assert "resumes from step 10." in launch(on, *same, "grpo.max_num_steps=77").stderr
    said = launch(on, *same, "grpo.seed=2", status=2).stderr
    assert re.search(r"grpo.seed was \d+ and is 2.*logger.log_dir.*--resume-changed", said, re.S)
    assert "from step 10." in launch(on, *same, "grpo.seed=2", "--resume-changed").stderr
    said = launch(on, *same, "grpo.seed=2", "logger.log_dir=logs/two").stderr
    assert "step 10" not in said
    assert "each other's" not in said


def test_a_job_resumes_from_a_released_checkpoint(work):
    released = Path(__file__).parents[1] / "fixtures/released_54a6740"
    for name in ("base", "whole"):
        shutil.copytree(released / name, work / name)
    shutil.copy(released / "run.yaml", work)
    assert "resumes from step 2." in launch("slurm", recipe="run.yaml").stderr


def test_a_job_stops_after_two_attempts_in_a_row_that_saved_nothing(sbatch, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "1")  # the job's is 7
    result = launch("slurm", f"logger.log_dir={tmp_path}/runs/${{oc.env:SLURM_JOB_ID}}")
    assert "Export SLURM" not in result.stderr
    folder = tmp_path / "runs/7/checkpoints"
    for name, status in [("step_5.unfinished", 0), ("step_5", 0), ("step_5", 0), ("step_5", 1)]:
        job = sbatch(result.stdout, SAVES=str(folder / name))
        job.near_the_time_limit()
        assert job.wait() == status, job.said
        assert (["requeue", "7"] in job.calls("scontrol")) == (status == 0)
    assert f"saved nothing in {folder}" in job.said
    assert f"{tmp_path}/runs/7:" in str(job.calls("srun"))


def test_a_run_that_fails_as_it_stops_for_the_time_limit_is_requeued(sbatch):
    job = sbatch(launch("slurm").stdout, LAST_STATUS="1")
    job.near_the_time_limit()
    assert job.wait() == 0
    assert "exit status 1 as it stopped" in job.said
    assert ["requeue", "7"] in job.calls("scontrol")


def test_the_targets_of_links_are_mounted(tmp_path, work, write):
    write("store/blobs/1", "{}")
    rows = write("data/rows.jsonl", '{"input": "123=", "output": "321"}\n')
    for folder in ("store/snapshots/a", "between", "cache", "hub"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "store/snapshots/a/tokenizer.json").symlink_to("../../blobs/1")
    (tmp_path / "store/snapshots/a/loop").symlink_to(".")
    (tmp_path / "between/rows.jsonl").symlink_to(rows)
    (work / "rows.jsonl").symlink_to("../between/rows.jsonl")
    (tmp_path / "hub/hub").symlink_to(tmp_path / "cache")
    overrides = [
        "data.train.data_path=rows.jsonl",
        f"policy.tokenizer.name={tmp_path}/store/snapshots/a",
    ]
    job = ClusterJob.of(ResolvedConfig.of(read_recipe(FLAGSHIP, overrides)), "train", IMAGE, None)
    expected = "between cache data hub store/blobs store/snapshots/a work"
    assert mounted(slurm.script(job, ())) == [f"{tmp_path}/{each}" for each in expected.split()]


def test_a_module_on_pythonpath_reaches_the_job(tmp_path, write, monkeypatch, sbatch):
    write("lib/launched_reward.py", "def reward(prompt, completion, row):\n    return 1.0\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "lib"))
    monkeypatch.syspath_prepend(tmp_path / "lib")
    reward = "data.train.rewards=[{function: 'launched_reward:reward'}]"
    script = launch("slurm", reward, recipe="quickstart-own-reward").stdout
    assert str(tmp_path / "lib") in mounted(script)
    job = sbatch(script, SLURM_JOB_NODELIST="one", STATUS="0", PYTHONPATH="/of/the/image")
    assert job.wait() == 0, job.said
    assert (job.state / "python_path").read_text() == f"{tmp_path}/lib:/of/the/image\n"
    result = launch("kuberay", reward, recipe="quickstart-own-reward")
    assert "launched_reward.py to /shared/modules/launched_reward.py" in result.stderr
    for pod in pods(yaml.safe_load(result.stdout)):
        assert {"name": "PYTHONPATH", "value": "/shared/modules"} in pod["spec"]["containers"][0][
            "env"
        ]


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("registry.example/a/b:1", "registry.example#a/b:1"),
        ("docker://localhost:5000/b", "localhost:5000#b"),
        ("registry.example#a/b:1", "registry.example#a/b:1"),
        ("docker.io/a/b:1.0@sha256:0f", "a/b:1.0@sha256:0f"),
        ("dockerd://b:1", "dockerd://b:1"),
        ("x.sqsh", "{work}/x.sqsh"),
        ("./x", "{work}/x"),
        ("~/x.sqsh", "/home/me/x.sqsh"),
    ],
)
def test_an_image_is_named_as_pyxis_takes_it(work, monkeypatch, typed, expected):
    monkeypatch.setenv("HOME", "/home/me")
    images.require_usable(typed)
    assert images.for_pyxis(typed) == expected.format(work=work)


def test_a_missing_image_is_named_and_a_registrys_is_better_imported(work):
    assert (
        "enroot import --output image.sqsh docker://registry.example#rl:1" in launch("slurm").stderr
    )
    assert "x.sqsh is not a file" in launch("slurm", "--image=x.sqsh").stderr
    (work / "x.sqsh").touch()
    assert "sqsh" not in launch("slurm", "--image=x.sqsh").stderr


def test_a_job_that_does_not_fit_its_gpus_says_so():
    assert "does not fit" not in launch("slurm").stderr
    assert "does not fit on --gpu h100" in launch("slurm", "cluster.num_nodes=1").stderr
    assert "does not fit" not in launch("slurm", "cluster.num_nodes=1", "--gpu=400").stderr


@pytest.mark.parametrize(
    "override",
    [
        "data.train.data_path=/claim/rows.jsonl",
        "data.train.data_path=/claim/*.jsonl",
        "data.train.prompt_file=/claim/prompt.txt",
        "data.train.rewards=[{function: '/claim/mine.py:reward'}]",
        "policy.model_name=/claim/model",
        "policy.tokenizer.chat_template=/claim/chat.jinja",
    ],
)
def test_a_file_may_be_only_on_the_claim(override):
    own = ["data.train.dataset_name=ResponseDataset"] if "data_path" in override else []
    arguments = ["--claim=ours:/claim", *own, override]
    said = launch("kuberay", *arguments, recipe="quickstart-own-reward").stderr
    assert re.search(f"warning: .*{override.partition('=')[0]}.* is not on this machine", said)


def test_kuberay_says_where_files_go_and_refuses_those_that_no_pod_can_have(write, work):
    write("work/recipes/parent.yaml", "defaults: quickstart\n")
    mine = write("work/recipes/mine.yaml", "defaults: parent.yaml\n")
    write("work/absolute.yaml", f"defaults: [{mine}]\n")
    write("else/prompt.txt", "{}")
    said = launch("kuberay", recipe="recipes/mine.yaml").stderr
    for name in ("mine", "parent"):
        assert f"copy {work}/recipes/{name}.yaml to /shared/recipes/{name}.yaml" in said
    for recipe, *overrides in (
        [mine],
        ["absolute.yaml"],
        ["quickstart", "data.train.prompt_file=../else/prompt.txt"],
    ):
        assert "pods cannot have" in launch("kuberay", *overrides, recipe=recipe, status=2).stderr
    assert "copy" not in launch("kuberay", f"--claim=ours:{work}", recipe=mine).stderr


def test_a_rayjob_has_a_deadline_to_start_nccls_variables_and_a_log_that_lasts(monkeypatch, work):
    monkeypatch.setenv("NCCL_IB_HCA", "mlx5_$(A)")
    document = rayjob()
    assert document["spec"]["preRunningDeadlineSeconds"] == 1800
    longer = rayjob("cluster.placement_timeout_seconds=7200")
    assert longer["spec"]["preRunningDeadlineSeconds"] == 7200
    head, worker = (pod["spec"] for pod in pods(document))
    assert {"name": "NCCL_IB_HCA", "value": "mlx5_$$(A)"} in head["containers"][0]["env"]
    assert [each["key"] for each in worker["tolerations"]] == ["nvidia.com/gpu"]
    shell = shlex.split(document["spec"]["entrypoint"])[:4]
    for _ in range(2):
        done = subprocess.run([*shell, "sh", "-c", "echo no >&2; exit 2"], capture_output=True)
        assert (done.returncode, done.stdout) == (2, b"no\n")
    assert (work / f"{document['metadata']['name']}.out").read_text() == "no\nno\n"


def test_two_secrets_of_one_name_are_told_apart():
    keys = [f"policy.{cfg}.env_vars.MY_TOKEN" for cfg in ("megatron_cfg", "generation.vllm_cfg")]
    said = launch("slurm", *(f"{key}={SECRET}{at}" for at, key in enumerate(keys))).stderr
    named = dict(re.findall(r"(\w+) \(for ([\w.]+)\)", said))
    assert sorted(named.values()) == sorted(keys)


PIECES = ["$(id)", "$(HF_HOME)", "$$", "$", "`", "'", '"', "\\", "\n", "\r\n", "#", "!", ": ", "%j"]
CHARACTERS = st.characters(exclude_categories=["Cs"], exclude_characters="\0{")
TEXTS = st.lists(st.sampled_from(PIECES) | CHARACTERS, max_size=12).map("".join)


def words_after(shell, text):
    said = subprocess.run([shell, "-c", text], capture_output=True, check=True).stdout
    return said.decode().split("\0")[:-1]


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(TEXTS, min_size=1, max_size=4))
@example(["$$$(HF_HOME)'$", "\\\n\x85\u2028 "])
def test_overrides_stay_text_whatever_they_hold(texts):
    overrides = [f"logger.wandb.notes=a {text}" for text in texts]
    resolved = ResolvedConfig.of(read_recipe("quickstart", overrides))
    job, printing = ClusterJob.of(resolved, "train", IMAGE, None), "printf '%s\\0'"
    assert job.command[3 : 3 + len(texts)] == overrides

    script = slurm.script(job, ())
    assert all(line.isprintable() for line in script.split("\n"))
    values = script.partition("\n# The three functions")[0]
    assert words_after("bash", f'{values}\n{printing} "${{command[@]}}"') == job.command

    manifest = kuberay.manifest(job, kuberay.Site.of("ours", "none"))
    entrypoint = yaml.safe_load(manifest)["spec"]["entrypoint"]
    # Kubernetes expands these two in the submitter's argument. Bash then splits it, and `ray job
    # submit` joins the words again for sh.
    assert not re.search(r"\$[$(]", entrypoint)
    words = words_after("bash", f"{printing} {entrypoint.strip()} ;")
    assert words_after("sh", f"{printing} {shlex.join(words)}")[4:] == job.command
