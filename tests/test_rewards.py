"""The verifiers, and the pool that survives them."""

import contextlib
import json

import psutil
import pytest

from nemo_rl_moe.batch import Prompt
from nemo_rl_moe.config.keys import with_defaults
from nemo_rl_moe.envs import verifiers
from nemo_rl_moe.envs.pool import ScoringPool
from nemo_rl_moe.envs.scoring import Scorer
from nemo_rl_moe.errors import RunError

ENV = with_defaults({})["env"]


def prompt(answer, reward="math"):
    return Prompt(None, "", answer, reward, "rows.jsonl:7")


@pytest.fixture
def faulty():
    with contextlib.closing(Scorer(ENV, [])) as scorer:
        scorer.pools["math"] = ScoringPool("tests.faulty_rewards:score", 2, timeout=1.0)
        yield scorer


def test_the_verifiers_run_in_their_processes():
    cases = [
        (prompt("1,200"), r"So it is \boxed{1200}.", 1),
        (prompt(r"\frac{1}{2}"), "The answer is $0.5$", 1),
        (prompt("6 x 12 is 72.\n#### 72"), "She sold 72 clips.", 1),
        (prompt("72"), r"72 is tempting, but \boxed{71}", 0),
        (prompt("72"), "", 0),
        (prompt("abc", "exact_match"), " abc\n", 1),
        (prompt("abc", "exact_match"), "abcd", 0),
        (prompt("1234", "position_match"), "193", 0.5),
    ]
    with contextlib.closing(Scorer(ENV, ["math"])) as scorer:
        assert scorer.score([(p, text) for p, text, _ in cases]) == [reward for *_, reward in cases]
        assert not scorer.failures


@pytest.mark.parametrize(
    ("text", "reward"),
    [("Answer: 3\n**Answer:** $34$.", 1), (r"Answer: \boxed{34}", 1), ("It is 34", 0), ("Answer: 35", 0)],
)
def test_dapos_verifier_reads_the_last_answer_line(text, reward):
    assert verifiers.dapo_math_verify(text, "34") == reward


def test_gsm8ks_own_solutions_score_one(outside_data):
    rows = [json.loads(line) for line in (outside_data / "gsm8k/train.jsonl").read_text().splitlines()[:50]]
    assert all(verifiers.hf_math_verify(rf"\boxed{{{row['answer'].split()[-1]}}}", row["answer"]) for row in rows)


def test_stuck_and_dead_workers_are_replaced_and_counted_apart_from_wrong_answers(faulty):
    first = [scorer.process.pid for scorer in faulty.pools["math"].scorers]
    texts = ["hang", "hang", "hang", "right", "raise", "wrong", "die", "hoard", "right"]
    assert faulty.score([(prompt("right"), text) for text in texts]) == [0, 0, 0, 1, 0, 0, 0, 0, 1]
    assert faulty.failures == {"timeout": 3, "error": 3}
    assert not any(map(psutil.pid_exists, first))


def test_a_reward_that_keeps_failing_or_is_not_finite_stops_the_run(faulty):
    with pytest.raises(RunError, match=r"is nan for rows\.jsonl:7"):
        faulty.score([(prompt("1"), "nan")])
    with pytest.raises(RunError, match=r"64 times in a row.*the planted fault"):
        faulty.score([(prompt("1"), "raise")] * 64)
