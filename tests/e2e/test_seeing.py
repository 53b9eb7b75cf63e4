"""Evaluation, saved samples, the trackers and the report."""

import contextlib
import html.parser
import itertools
import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from nemo_rl_moe import api
from nemo_rl_moe.errors import RecipeError
from nemo_rl_moe.metrics.summary import Estimate, best_of
from nemo_rl_moe.spec.layout import Layout
from nemo_rl_moe.trainer import launch
from tests.support.commands import document, run
from tests.support.rig import findings
from tests.support.runs import Run

VALIDATING = [
    "grpo.val_at_start=true",
    "grpo.val_period=2",
    "grpo.val_num_generations_per_prompt=3",
]
HOSTILE = "</samp><script>alert(1)</script><img src=x onerror=alert(1)>\x1b[2J\u202e$\\frac{$"


@pytest.fixture(scope="module")
def trained(rig, tmp_path_factory):
    """Stopped after step 2 and resumed, with TensorBoard on."""
    stated = [*VALIDATING, "grpo.max_val_samples=20", "logger.tensorboard_enabled=true"]
    return Run(rig, tmp_path_factory.mktemp("run"), *stated).train("grpo.max_num_steps=2").train()


@pytest.fixture
def shared_ranks(rig, monkeypatch):
    monkeypatch.setattr(launch, "cluster_for", lambda *_: contextlib.nullcontext(rig.cluster))


@given(st.lists(st.sampled_from([0.0, 0.0, 0.5, 1.0]), min_size=1, max_size=6), st.integers(1, 6))
def test_pass_at_k_is_the_mean_over_every_choice_of_k_samples(rewards, k):
    k = min(k, len(rewards))
    expected = np.mean([max(chosen) for chosen in itertools.combinations(rewards, k)])
    assert best_of(np.array([rewards]), k)[0] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ([1] * 8 + [0] * 2, (0.8, 0.4902, 0.9433)),
        ([0] * 10, (0, 0, 0.2775)),
        ([2, 4, 6], (4, 1.7368, 6.2632)),
    ],
)
def test_the_intervals_equal_hand_calculations(scores, expected):
    found = Estimate.of(np.array(scores, float))
    assert (found.value, found.low, found.high) == pytest.approx(expected, abs=1e-4)


def test_the_paired_interval_is_bonett_and_prices_for_right_and_wrong_answers():
    wins, losses, count = 26, 4, 48
    up, down = (wins + 1) / (count + 2), (losses + 1) / (count + 2)
    margin = 1.959964 * np.sqrt((up + down - (up - down) ** 2) / (count + 2))
    found = Estimate.of_differences(np.repeat([1.0, -1, 0], [wins, losses, count - wins - losses]))
    expected = (wins - losses) / count, up - down - margin, up - down + margin
    assert (found.value, found.low, found.high) == pytest.approx(expected)


@pytest.mark.parametrize(("prompts", "samples"), [(10, 1), (100, 1), (30, 8), (200, 8)])
def test_the_paired_interval_covers_the_true_gain_without_being_much_too_wide(prompts, samples):
    random, covered = np.random.default_rng(0), []
    for _ in range(1000):
        chance = random.uniform(0, 0.9, prompts)
        own, other = (random.binomial(samples, chance + gain) / samples for gain in (0.1, 0))
        found = Estimate.of_differences(own - other)
        covered.append(found.low <= 0.1 <= found.high)
    assert 0.935 < np.mean(covered) < 0.99


def test_eval_gives_what_training_logged_for_the_base_model_and_a_checkpoint(trained, shared_ranks):
    steps, before = trained.metrics(), sorted(trained.folder.rglob("*"))
    arguments = trained.arguments(layout=Layout(2, ep=2))[1:]
    base, last = (
        document("eval", *arguments),
        document("eval", *arguments, "--checkpoint", trained.checkpoints),
    )
    assert base["accuracy"]["value"] == pytest.approx(steps[0]["validation_at_start/accuracy"])
    assert last["accuracy"]["value"] == pytest.approx(steps[3]["validation/accuracy"])
    assert last["pass_at"]["3"]["value"] == pytest.approx(steps[3]["validation/pass_k"])
    assert (last["step"], last["prompts"], list(last["pass_at"])) == (4, 20, ["1", "2", "3"])
    output = run(
        "eval", *arguments, "-k", "5", "--checkpoint", trained.checkpoints / "step_2"
    ).stdout
    assert "Step 2 on 20 prompts x 5 samples" in output
    assert "pass@5" in output
    assert sorted(trained.folder.rglob("*")) == before


def test_eval_compares_two_checkpoints_on_the_same_prompts(trained, shared_ranks, tmp_path):
    arguments = ["eval", *trained.arguments()[1:], "--checkpoint", trained.checkpoints]
    steps, out = trained.metrics(), tmp_path / "both.jsonl"
    found = document(*arguments, "--against", trained.checkpoints / "step_2", "--out", out)
    paired = found["comparison"]
    assert (found["step"], paired["baseline"]["step"], paired["prompts"]) == (4, 2, 20)
    gain = steps[3]["validation/accuracy"] - steps[1]["validation/accuracy"]
    assert paired["accuracy"]["value"] == pytest.approx(gain)

    lines = [json.loads(line) for line in out.read_text().splitlines()]
    assert [line.get("baseline", False) for line in lines] == [False] * 60 + [True] * 60
    assert [line["prompt"] for line in lines[:60]] == [line["prompt"] for line in lines[60:]]
    own, other = np.array([round(3 * line["reward"]) for line in lines]).reshape(2, 20, 3).sum(2)
    assert (paired["better"], paired["worse"]) == ((own > other).sum(), (own < other).sum())
    assert paired["accuracy"] == pytest.approx(vars(Estimate.of_differences((own - other) / 9)))

    output = run(*arguments, "--against", "base").stdout
    gain = steps[3]["validation/accuracy"] - steps[0]["validation_at_start/accuracy"]
    assert "The base model on 20 prompts" in output
    assert f"paired 95% intervals:\n  accuracy  {gain:+.3f}" in output
    assert "do not show which is better" in output


@pytest.mark.rotating
def test_eval_refuses_to_compare_checkpoints_that_held_out_other_prompts(
    rig, trained, shared_ranks, tmp_path
):
    other = Run(rig, tmp_path, "data.train.seed=7", "grpo.max_num_steps=1").train()
    arguments = ["--checkpoint", trained.checkpoints, "--against", other.checkpoints]
    refusal = run("eval", *trained.arguments()[1:], *arguments, status=2).stderr
    assert "held out different validation prompts" in refusal


def test_eval_refuses_another_model_a_missing_checkpoint_and_a_recipe_without_validation_data(
    trained, shared_ranks
):
    arguments = trained.arguments()[1:]
    for more, message in [
        (["grpo.seed=1", "--checkpoint", trained.checkpoints], "belongs to another model"),
        (["--checkpoint", trained.folder / "nowhere"], "neither a checkpoint"),
        (["--against", "base"], "Add --checkpoint"),
        (["--checkpoint", trained.checkpoints, "--against", "./base"], "neither a checkpoint"),
        (["data.train.split_validation_size=0"], "There are no validation prompts"),
    ]:
        assert message in run("eval", *arguments, *more, status=2).stderr


def test_the_python_api(rig, trained, shared_ranks, tmp_path):
    overrides = trained.recipe(f"logger.log_dir={tmp_path}").overrides
    steps = api.train("quickstart", overrides, quiet=True)
    assert [step["train/loss"] for step in steps] == [
        step["train/loss"] for step in trained.metrics()
    ]
    found = api.evaluate("quickstart", overrides, checkpoint=tmp_path / "checkpoints", quiet=True)
    assert (
        found.accuracy.low < found.accuracy.value == pytest.approx(steps[-1]["validation/accuracy"])
    )
    with pytest.raises(api.InputError, match="Did you mean seed"):
        api.train("quickstart", ["grpo.sed=1"])


def test_samples_and_tensorboard_have_each_step_once_across_a_resume(trained):
    samples = [
        json.loads(line) for line in (trained.folder / "samples.jsonl").read_text().splitlines()
    ]
    assert [s["step"] for s in samples if s["split"] == "train"] == [1, 1, 2, 2, 3, 3, 4, 4]
    assert {s["step"] for s in samples if s["split"] == "validation"} == {0, 2, 4}
    for sample in samples:
        assert (
            sample["reward"]
            == sum(map(str.__eq__, sample["completion"], sample["prompt"][2::-1])) / 3
        )
    events = EventAccumulator(str(trained.folder / "tensorboard")).Reload().Scalars("train/reward")
    assert [(e.step, e.value) for e in events] == [
        (m["step"], pytest.approx(m["train/reward"])) for m in trained.metrics()
    ]


def test_wandb_gets_the_steps_and_no_secret_offline(rig, tmp_path, monkeypatch):
    import wandb

    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    for name, value in {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "NRM_SECRET": "hunter2-hunter2",
    }.items():
        monkeypatch.setenv(name, value)
    stated = ["logger.wandb_enabled=true", "logger.wandb={project: my-project, name: my-name}"]
    try:
        done = Run(
            rig, tmp_path, *stated, "policy.megatron_cfg.env_vars.A=${oc.env:NRM_SECRET}"
        ).train()
    finally:
        wandb.teardown()
    (stored,) = (path.read_bytes() for path in tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert all(
        text.encode() in stored
        for text in ("my-project", "my-name", repr(done.metrics()[3]["train/grad_norm"]))
    )
    assert b"hunter2" not in stored


def test_a_tracker_that_cannot_start_refuses_the_run_and_an_unknown_option_is_reported(
    rig, tmp_path, write
):
    with pytest.raises(RecipeError, match="tensorboard cannot start"):
        Run(
            rig,
            tmp_path,
            "logger.tensorboard_enabled=true",
            f"logger.tensorboard.log_dir={write('file', '')}",
        ).train()
    (warning,) = findings(
        "quickstart", "logger.wandb_enabled=true", "logger.wandb.projet=a", level="warning"
    )
    assert "Did you mean project?" in warning.message


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.policies, self.text = [], [], [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.links += [value for name, value in attrs if name in ("src", "href", "xlink:href")]
        if ("http-equiv", "Content-Security-Policy") in attrs:
            self.policies.append(dict(attrs)["content"])

    def handle_data(self, data):
        self.text += data


def test_the_report_compares_runs_is_self_contained_and_keeps_text_as_text(trained, tmp_path):
    other = shutil.copytree(trained.folder, tmp_path / "<b>other")
    with (
        (other / "samples.jsonl").open("a") as samples,
        (other / "metrics.jsonl").open("a") as metrics,
        (other / "messages.jsonl").open("a") as messages,
    ):
        messages.write(json.dumps({"step": 5, "level": "error", "message": HOSTILE}) + "\n")
        samples.write(
            json.dumps({"step": 5, "split": "train", "prompt": HOSTILE, "completion": HOSTILE})
            + "\n"
        )
        metrics.write(
            json.dumps({"step": 5, "train/grad_norm": None, f"train/reward/{HOSTILE}": 1})
            + '\n{"step": 6, "tr'
        )
    (other / "recipe.yaml").write_text(json.dumps({"policy": {"model_name": HOSTILE}}))
    assert (
        "metrics.jsonl:6 is not a whole step"
        in run("report", trained.folder, other, "-o", tmp_path / "r.html").stderr
    )
    page = Page(tmp_path / "r.html")
    assert page.tags.count("svg") == page.tags.count("figure") > 12
    assert not {"script", "img", "b", "link"} & set(page.tags)
    assert page.policies == ["default-src 'none'; style-src 'unsafe-inline'; img-src data:"]
    assert all(link.startswith(("#", "data:")) for link in page.links)
    assert page.text.count("<script>alert(1)</script>") == 7
    assert not {"\x1b", "\u202e"} & set(page.text)


def test_the_report_refuses_what_is_not_a_run_and_replaces_only_a_report(trained, tmp_path, write):
    refusal = run("report", trained.folder.parent, status=2).stderr
    assert f"such as {trained.folder}" in refusal.replace(", /", " such as /")
    assert (
        "is not a report"
        in run("report", trained.folder, "-o", write("mine.html", "mine"), status=2).stderr
    )
    write("new/metrics.jsonl", '{"step": 1, "format_version": 2}\n')
    assert "Upgrade" in run("report", tmp_path / "new", status=2).stderr
    write("old/metrics.jsonl", '{"step": 1, "train/reward": 0.5, "format_version": 1}\n')
    for _ in range(2):
        run("report", tmp_path / "old", "-o", tmp_path / "r.html")
    assert "0.500" in Page(tmp_path / "r.html").text
