"""What rewards see of a completion, what they pay for, and what they leave behind."""

import json
import runpy
import subprocess
import sys
import time

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_rl_moe.rewards.builtin import last_number
from nemo_rl_moe.rewards.dapo import dapo_math_verify
from nemo_rl_moe.rewards.verifiers import hf_math_verify
from nemo_rl_moe.trainer.evaluation import evaluate
from tests.support.runs import Run, _is_alive
from tests.support.scoring import scoring

DELIMITER = "env.math.reasoning_delimiter=</think>"


@pytest.mark.parametrize(
    ("given_answer", "answer", "reward"),
    [
        (r"\frac{1}{5^{40}}", r"\frac{1}{5^{41}}", 0),
        (r"2^{-100}", r"3^{-100}", 0),
        (r"(1, \frac{1}{5^{40}})", r"(1, \frac{1}{5^{41}})", 0),
        (r"[0, 2^{-80}]", r"[0, 2^{-81}]", 0),
        (r"y = \frac{x}{5^{40}}", r"y = \frac{x}{5^{41}}", 0),
        (
            r"\begin{pmatrix} 2^{-80} \\ 1 \end{pmatrix}",
            r"\begin{pmatrix} 2^{-81} \\ 1 \end{pmatrix}",
            0,
        ),
        (r"\pi + 10^{-30}", r"\pi", 0),
        ("0.0000001", "0.0000002", 0),
        ("0.0000001", "0", 0),
        (r"6.6 \times 10^{-34}", r"1.6 \times 10^{-19}", 0),
        (r"\frac{5}{5^{41}}", r"5^{-40}", 1),
        (r"\frac{1}{\sqrt{2}}", r"\frac{\sqrt{2}}{2}", 1),
        (r"\sqrt{3 + 2\sqrt{2}}", r"1 + \sqrt{2}", 1),
        ("0.0000001", "10^{-7}", 1),
        (r"66 \times 10^{-35}", r"6.6 \times 10^{-34}", 1),
        ("0.333333", r"\frac{1}{3}", 1),
        (r"10\%", "10", 1),
        (r"12.5\%", "0.125", 1),
        ("0.0", "0", 1),
        ("1e-7", "0.0000001", 1),
        ("0.0000001", "1E-07", 1),
        ("2.5e3", "2500", 1),
        ("6.6e-34", r"6.6 \times 10^{-34}", 1),
        ("1e-7", "1e-8", 0),
        ("1e-7", "-7", 0),
        ("2e-1", "2e - 1", 1),
        ("2e-1", "-1 + 2e", 1),
        (r"5 \text{ cm}", r"5 \text{ km}", 0),
        (r"5\,\mathrm{kg}", "5 grams", 0),
        (r"5 \text{ cm}^2", r"5 \text{ cm}", 0),
        (r"5 \text{ m/s}", r"5 \text{ km/h}", 0),
        (r"5 \text{ hours}", r"5 \text{ minutes}", 0),
        (r"\$5", r"5 \text{ cents}", 0),
        (r"5 \text{ kilometres}", r"5 \text{ km}", 1),
        (r"5 \text{ square feet}", r"5 \text{ ft}^2", 1),
        (r"5 \text{ mph}", r"5 \text{ miles per hour}", 1),
        (r"\$5", r"5 \text{ dollars}", 1),
        (r"5 \text{ cm}", "5", 1),
        ("5", r"5 \text{ km}", 1),
        ("(2, 1)", "1, 2", 0),
        ("(1, 2)", "1, 2", 1),
        ("2, 1", "1, 2", 1),
        (r"\{2, 1\}", r"\{1, 2\}", 1),
    ],
)
def test_small_numbers_are_told_apart_and_equal_ones_stay_equal(given_answer, answer, reward):
    assert hf_math_verify(rf"\boxed{{{given_answer}}}", answer) == reward


@pytest.mark.parametrize(
    ("completion", "answer", "reward"),
    [
        (r"\boxed{3}. Wait, that is wrong: \boxed{5}", "5", 1),
        (r"\boxed{3}. Wait, that is wrong: \boxed{5}", "3", 0),
        (r"\boxed{3}. Wait, that is wrong: \boxed{5}", "3, 5", 0),
        (r"\boxed{3}, no, \boxed{\frac{10}{2}}", "5", 1),
        (r"The final answer is $3$. I hope it is correct. No: \boxed{5}", "5", 1),
        (r"\boxed{3} or \boxed{5}", "5", 0),
        (r"$x = \boxed{3}$ and $x = \boxed{5}$", "5, 3", 1),
        (r"\boxed{5}, in \boxed{} as you asked", "5", 1),
        (r"\boxed{5} cm", "5 km", 0),
        (r"\boxed{5} in all", "5 km", 1),
        ("It is 5 cm.", "5 km", 0),
        ("It is 1e-7.", "0.0000001", 1),
        ("It is 1e-7.", "7", 0),
    ],
)
def test_the_final_answer_is_the_one_that_counts(completion, answer, reward):
    assert hf_math_verify(completion, answer) == reward


@pytest.mark.parametrize(
    ("completion", "answer", "reward"),
    [
        ("7/2", "1/2", 0),
        ("2", "1/2", 0),
        ("0.5", "1/2", 1),
        (r"\frac{1}{2}", "0.50", 1),
        ("5", ".5", 0),
        ("0.5", ".5", 1),
        ("1e-7", "0.0000001", 1),
        ("1e-7", "7", 0),
        (r"1{,}000", "1000", 1),
        ("Done.5", "5", 1),
    ],
)
def test_last_number_compares_values(completion, answer, reward):
    assert last_number(completion, answer) == reward


PIECES = [
    *(
        "Answer:",
        "answer : ",
        "\n",
        " ",
        "$",
        ".",
        "=",
        ",",
        "1",
        "000",
        "a ",
        "an ",
        "x",
        "{",
        "}",
        '"',
        "\\",
        "^2",
    ),
    *(
        r"\boxed{",
        r"\text{",
        r"\textbf{",
        r"\overline{",
        r"\mbox{",
        r"\frac",
        r"\sqrt",
        r"\$",
        r"^\circ",
        "{,}",
    ),
    *("and}", "m}", "s}", "km", "square", r"\ldots", r",\!", r"\;", "y" * 140),
]


def test_dapos_rule_is_nemo_rls(outside_data):
    theirs = runpy.run_path(outside_data / "nemo-rl-source/environments/dapo_math_verifier.py")
    text = st.lists(st.sampled_from(PIECES + theirs["REMOVED_EXPRESSIONS"]), max_size=8).map(
        "".join
    )

    @settings(max_examples=600)
    @given(text, text, text)
    def agree(before, answer, after):
        completion = f"{before}Answer: {answer}{after}"
        for truth in (
            answer,
            theirs["compute_score"](completion, "")["pred"].replace("[INVALID]", "?"),
        ):
            assert (
                dapo_math_verify(completion, truth)
                == theirs["compute_score"](completion, truth)["score"]
            )

    agree()


@pytest.mark.parametrize("reward", ["math", "last_number"])
def test_a_guess_inside_the_reasoning_is_not_paid(reward):
    cases = {
        r"<think>Maybe \boxed{5}.</think> I give up.": 0,
        r"<think>Maybe \boxed{5}.": 0,
        r"<think>a</think>\boxed{5}</think> No.": 0,
        r"<think>Maybe \boxed{4}.</think> \boxed{5}": 1,
    }
    with scoring(f"data.default.env_name={reward}", DELIMITER) as (score, scorer):
        assert score([("5", text) for text in cases]) == list(cases.values())
        assert not scorer.failures


SPAWNING = """
import os, subprocess, time
def score(prompt, text, row):
    command = ["sleep", "600"]
    children = [subprocess.Popen(command, start_new_session=own).pid for own in (False, True)]
    children.append(int(subprocess.check_output("sleep 600 > /dev/null & echo $!", shell=True)))
    with open(os.path.dirname(__file__) + "/children", "a") as file:
        print(*children, file=file)
    if text == "die":
        os._exit(1)
    time.sleep(600 * (text == "hang"))
    return 1
"""


def living(folder):
    pids = set(map(int, (folder / "children").read_text().split()))
    return [
        process for process in psutil.process_iter() if process.pid in pids and _is_alive(process)
    ]


def test_no_process_outlives_a_reward_that_times_out_dies_or_returns(write, tmp_path):
    listed = [
        {"function": f"{write('mine.py', SPAWNING)}:score", "timeout_seconds": 1, "num_workers": 1}
    ]
    with scoring(f"data.default.rewards={json.dumps(listed)}") as (score, _):
        # A replacement still runs the code that the run began with.
        write("mine.py", "def score(*_): return 7")
        for text in ("hang", "die"):
            assert score([("1", text)]) == [None]
            assert living(tmp_path) == []
        assert score([("1", "fine")]) == [1]
        assert len(living(tmp_path)) == 3
    assert living(tmp_path) == []


def test_nor_a_driver_that_is_killed(write, tmp_path):
    target = f"{write('mine.py', SPAWNING)}:score"
    code = (
        "from tests.support.scoring import listing, scoring\n"
        f"with scoring(listing(dict(function={target!r}, timeout_seconds=600))) as (score, _):\n"
        "    score([('', 'hang')])"
    )
    driver = subprocess.Popen([sys.executable, "-c", code])
    while not ((tmp_path / "children").exists() and living(tmp_path)) and driver.poll() is None:
        time.sleep(0.05)
    started = living(tmp_path)
    driver.kill()
    driver.wait()
    assert len(started) == 3
    assert psutil.wait_procs(started, timeout=20)[1] == []


def test_validation_sources_share_the_samples_and_each_has_its_accuracy(rig, write, tmp_path):
    def source(stem, count, worth, **more):
        path = write(f"{stem}.jsonl", (json.dumps({"input": "1", "worth": worth}) + "\n") * count)
        return {"data_path": path, "env_name": f"{reward}:worth", **more}

    reward = write("mine.py", "def worth(_, __, row): return row['worth']")
    listed = [
        source("easy", 20, 1),
        source("hard", 20, 0, name="aime"),
        source("few", 2, 0.5),
        source("b/few", 1, 0.5),
    ]
    stated = [
        f"data.validation={json.dumps(listed)}",
        "data.train.split_validation_size=0",
        "grpo.max_val_samples=13",
    ]
    run = Run(
        rig, tmp_path / "run", *stated, "grpo.max_num_steps=1", "grpo.val_at_end=true"
    ).train()
    found = {
        key.removeprefix("validation/"): value
        for key, value in run.metrics()[0].items()
        if "accuracy" in key
    }
    each = {"easy": 1, "aime": 0, "few": 0.5, "few_2": 0.5}
    assert found == {
        "accuracy": (5 + 1.5) / 13,
        **{f"accuracy/{name}": value for name, value in each.items()},
    }
    result = evaluate(run.recipe(), None, rig.cluster)
    assert {name: estimate.value for name, estimate in result.sources.items()} == each


@pytest.mark.parametrize("rounds", [2, 10], ids=["in the last round", "in an earlier round"])
def test_the_end_is_validated_where_the_data_ends_inside_dynamic_sampling(
    rig, write, tmp_path, rounds
):
    reward = write("mine.py", "def score(prompt, text, _): return len(text) * (int(prompt) < 4)")
    rows = write("rows.jsonl", "".join(json.dumps({"input": str(n)}) + "\n" for n in range(8)))
    stated = [
        f"data={json.dumps({role: {'data_path': rows} for role in ('train', 'validation')})}",
        "data.shuffle=false",
    ]
    stated += [
        f"data.default.env_name={reward}:score",
        "grpo.max_num_epochs=1",
        "grpo.val_at_end=true",
    ]
    stated += ["grpo.use_dynamic_sampling=true", f"grpo.dynamic_sampling_max_gen_batches={rounds}"]
    (only,) = (
        Run(rig, tmp_path / "run", "data=null", *stated, "grpo.num_generations_per_prompt=16")
        .train()
        .metrics()
    )
    assert only["validation/accuracy"] > 0
