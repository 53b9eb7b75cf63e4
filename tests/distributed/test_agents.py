"""Agents that are trained through the endpoint on real ranks, and `serve`."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import pytest

from nemo_rl_moe.rehearse.compare import difference
from nemo_rl_moe.spec.layout import Layout
from nemo_rl_moe.trainer.evaluation import evaluate
from tests.support import commands
from tests.support.asynchrony import ahead
from tests.support.endpoint_agents import CLIENT, user
from tests.support.rig import apart
from tests.support.runs import Run

AGENTS = "tests.support.endpoint_agents"
REPLAY = ["policy.router_replay.enabled=true", "data.train.num_workers=1"]
BRANCHING = [f"data.train.agent={AGENTS}:branching", "policy.generation.max_new_tokens=5", *REPLAY]


def assert_trained_as_sampled(metrics, limit=1.0001):
    assert all(step["train/turns_mean"] == 7 and step["train/grad_norm"] > 0 for step in metrics)
    assert all(step["train/token_mult_prob_error"] < limit for step in metrics)
    assert not any(step["train/agent_errors"] for step in metrics)
    assert not any(step["train/routing_disagreement"] for step in metrics)


def calls_by(write, pattern, name, **arguments):
    """The override with which a random model calls a tool, by a turn that starts with `pattern`."""
    field = {"open_pattern": rf"\A{pattern}", "transform": {"name": name, "arguments": arguments}}
    template = {"start_anchor_pattern": r"\Z", "fields": {"tool_calls": field, "content": {}}}
    return f"policy.tokenizer.response_template={write('calls.json', json.dumps(template))}"


def test_a_plain_client_gives_the_tokens_and_gradients_of_our_own_tool_loop(rig, write):
    calls = calls_by(write, "(?P<key>[0-7])", "look_up", key="{key}")
    shared = [calls, "policy.generation.max_new_tokens=4", "grpo.max_rollout_turns=4", *REPLAY]
    ours = rig.reference(*shared, "data.train.tools=[tests.support.agents:look_up]")
    theirs = rig.reference(*shared, f"data.train.agent={AGENTS}:tool_loop")

    # An agent's episode holds its own prompt, which has four tokens.
    samples = [([each[4:] for each in tokens], rewards) for tokens, rewards in theirs.samples]
    assert (found := difference(ours, replace(theirs, samples=samples))).agrees, str(found)
    for name in ("turns_mean", "out_of_tokens", "truncation_rate"):
        own, other = ([step[f"train/{name}"] for step in run.metrics] for run in (ours, theirs))
        assert own == other and any(own)


@pytest.mark.rotating
@pytest.mark.parametrize("layout", [Layout(1), Layout(4, pp=2, ep=2)], ids=["one", "pp-ep"])
def test_a_branching_agent_gives_the_same_run_in_any_order_of_requests(rig, layout):
    runs = rig.reference(*BRANCHING), rig.trace(*BRANCHING, layout=layout)
    assert_trained_as_sampled(runs[1].metrics)
    assert all(step["train/branches"] >= 5 * 15 for step in runs[1].metrics)
    # The order of the branches is that of the replies.
    unordered = [
        replace(run, samples=[(list(map(sorted, tokens)), each) for tokens, each in run.samples])
        for run in runs
    ]
    assert (found := difference(*unordered)).agrees, str(found)


@pytest.mark.rotating
@pytest.mark.parametrize("in_flight", [False, True])
def test_agents_run_ahead_of_training_resume_and_are_evaluated(rig, tmp_path, in_flight):
    validating = ["grpo.val_period=4", "grpo.max_val_samples=4"]
    run = Run(rig, tmp_path, *BRANCHING, *ahead(1, in_flight), *apart(1), *validating)
    metrics = run.train("grpo.max_num_steps=2").train().metrics()
    assert [step["step"] for step in metrics] == [1, 2, 3, 4]
    assert max(step["train/trajectory_age_max"] for step in metrics) == 1
    assert_trained_as_sampled(metrics[:1])
    scored = evaluate(run.recipe(), run.checkpoints, rig.cluster)
    assert scored.accuracy.value == pytest.approx(metrics[3]["validation/accuracy"])


@pytest.mark.rotating
def test_an_agent_of_openai_agents_trains_through_its_handoff(rig, write):
    stated = [
        calls_by(write, "[0-4]", "transfer_to_adder"),
        "data.train.agent=tests.support.handoff_agent:solve",
        "data.train.failure_score=0",  # the second agent has no such tool
        "policy.max_total_sequence_length=128",
        "policy.sequence_packing.train_mb_tokens=512",
    ]
    metrics = rig.reference(*stated, *REPLAY).metrics
    assert all(step["train/branches"] > 15 and step["train/grad_norm"] > 0 for step in metrics)
    assert all(step["train/token_mult_prob_error"] < 1.0001 for step in metrics)
    assert any(step["train/reward"] > 0.1 for step in metrics)


def served(use, *arguments):
    """Run `serve` until `use`, which gets a client, has returned, and give its result."""
    results = []

    def announce(printed):
        client = CLIENT.with_options(base_url=printed["base_url"], api_key=printed["api_key"])
        results.append(threads.submit(use, client))
        results[0].add_done_callback(lambda _: os.kill(os.getpid(), signal.SIGTERM))

    with ThreadPoolExecutor() as threads, mock.patch("nemo_rl_moe.cli.serve.print_json", announce):
        commands.run("serve", *arguments, "--json")
    return results[0].result()


def answer(client, text, **more):
    return client.chat.completions.create(model="m", messages=[user(text)], **more).choices[0]


@pytest.mark.usefixtures("shared_cluster")
def test_serve_answers_as_the_checkpoint_does_in_eval(rig, tmp_path, monkeypatch):
    greedy = ["policy.generation.val_temperature=0", "grpo.max_val_samples=4"]
    run = Run(rig, tmp_path, *greedy, "policy.megatron_cfg.optimizer.lr=0.1")
    run.train("grpo.max_num_steps=2")
    evaluate(run.recipe(), run.checkpoints, rig.cluster, out=tmp_path / "out.jsonl")
    rows = list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()))
    monkeypatch.setattr("nemo_rl_moe.trainer.serving.MAX_TURNS", 3)  # so that it forgets

    def use(client):
        assert answer(client, rows[0]["prompt"], max_tokens=1).finish_reason == "length"
        return [answer(client, row["prompt"]).message.content for row in rows]

    expected = [row["completion"] for row in rows]
    assert served(use, *run.arguments()[1:], "--checkpoint", run.checkpoints) == expected
    assert served(use, *run.arguments()[1:]) != expected


@pytest.mark.rotating
@pytest.mark.usefixtures("shared_cluster")
@pytest.mark.parametrize(
    "arguments",
    [
        ["quickstart-sft"],
        [
            "quickstart-async",
            "policy.generation.mcore_generation_config.expert_model_parallel_size=1",
        ],
    ],
    ids=["supervised", "non-colocated"],
)
def test_serve_takes_other_kinds_of_recipe(arguments):
    def use(client):
        return [answer(client, text, max_tokens=2).message.role for text in ("1=", "23=")]

    assert served(use, *arguments) == ["assistant"] * 2
