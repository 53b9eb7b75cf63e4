"""Episodes of several turns on real ranks."""

import html
import json

import numpy as np
import pytest

from nemo_rl_moe.rehearse.compare import difference
from nemo_rl_moe.report.runs import read_run
from nemo_rl_moe.spec.layout import Layout
from nemo_rl_moe.types import Request, Sampling
from tests.support import commands, probes
from tests.support.asynchrony import ahead
from tests.support.rig import apart, shared_engine
from tests.support.runs import Run
from tests.support.tiny_models import hf_greedy

TURNS = [
    "data.train.environment=tests.support.agents:Digits",
    "data.train.num_workers=1",
    "grpo.max_rollout_turns=4",
    "policy.generation.max_new_tokens=5",
    "policy.router_replay.enabled=true",
]
CRAMPED = "policy.generation.mcore_generation_config.buffer_size_gb=4e-5"


def assert_turns_were_trained_as_sampled(metrics):
    assert all(step["train/turns_max"] >= 3 and step["train/grad_norm"] > 0 for step in metrics)
    assert any(step["train/out_of_tokens"] for step in metrics)
    assert all(step["train/token_mult_prob_error"] < 1.0001 for step in metrics)
    assert not any(step["train/routing_disagreement"] for step in metrics)


@pytest.mark.rotating(core=["cramped"])
@pytest.mark.parametrize(
    ("layout", "more"),
    [
        (Layout(4, pp=2, ep=2), []),
        (Layout(4, tp=2, cp=2), []),
        (Layout(1), [CRAMPED]),
        (Layout(1), apart(2)),
    ],
    ids=["pp-ep", "tp-cp", "cramped", "apart"],
)
def test_turns_give_one_ranks_numbers(rig, layout, more):
    reference, other = rig.reference(*TURNS), rig.trace(*TURNS, *more, layout=layout)
    assert_turns_were_trained_as_sampled(other.metrics)
    assert (found := difference(reference, other)).agrees, str(found)


def test_the_cache_is_kept_between_turns(rig, tiny):
    policy = rig.policy(tiny.override("qwen3_moe"), *TURNS, "policy.generation.ignore_eos=true")
    engine, prompt, history = shared_engine(policy.workers), [1, 2, 3, 4], []

    def ask(samples, **more):
        request = Request(np.array(prompt, np.int32), (0,), samples, group=0, **more)
        future = engine.send(0, Sampling(temperature=0), request)
        while engine.work():
            pass
        return future.result()

    policy.each(probes.count_embedded_tokens)
    routed = 0
    for observation in ([7, 8, 9], [], []):
        (turn,) = ask(range(1), history=np.array(history, np.int32), routes_from=routed)
        routed += len(turn.routes)
        assert turn.tokens.tolist() == hf_greedy(tiny.model("qwen3_moe"), prompt + history, 5, ())
        history += [*turn.tokens.tolist(), *observation]
    assert policy.each(probes.embedded_tokens) == [len(prompt + history) - 1] == [routed]
    ask(range(0), ends=range(1))
    assert policy.each(probes.holds_a_cache) == [False]


@pytest.mark.rotating
@pytest.mark.parametrize("in_flight", [False, True])
def test_turns_run_ahead_of_training_and_resume(rig, tmp_path, in_flight):
    flight = f"grpo.async_grpo.in_flight_weight_updates={in_flight}"
    run = Run(rig, tmp_path, *TURNS, *ahead(), flight, *apart(1), "grpo.val_period=3")
    metrics = run.train("grpo.max_num_steps=2").train().metrics()
    assert [step["step"] for step in metrics] == [1, 2, 3, 4]
    assert max(step["train/trajectory_age_max"] for step in metrics) == 1
    assert metrics[0]["train/token_mult_prob_error"] < 1.0001
    assert all(step["train/turns_mean"] > 2 for step in metrics)
    assert metrics[2]["validation/turns_mean"] > 2


@pytest.mark.rotating
def test_the_report_and_eval_show_every_turn(rig, tmp_path, shared_cluster):
    from nemo_rl_moe.report.page import page  # tests/gpu imports this file without matplotlib

    run = Run(rig, tmp_path, *TURNS, "grpo.max_num_steps=1", "grpo.max_val_samples=5").train()
    sample = json.loads((tmp_path / "samples.jsonl").read_text().splitlines()[0])
    text = page([read_run(tmp_path)])
    assert all(
        f"<samp>{html.escape(turn['content'])}</samp>" in text
        for turn in sample["turns"]
        if turn["content"]
    )
    for shown in ("Turns an episode", sample["stop_reason"], "<small>environment "):
        assert shown in text

    out = tmp_path / "completions.jsonl"
    arguments = ["eval", *run.arguments()[1:], "-k", 4, "--out", out]
    said = commands.run(*arguments).stdout
    saved = list(map(json.loads, out.read_text().splitlines()))
    assert len(saved) == 20 and all(each["turns"] for each in saved)
    assert f"reward    {np.mean([each['reward'] for each in saved]):.3f}" in said
    assert "best of 4" in said and "pass@" not in said
    assert "exists" in commands.run(*arguments, status=2).output
