"""The 2-D all-to-all, sharded experts, side channels, load scaling and MXFP8, in real policies."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from nemo_rl_moe.checks.explain import explain
from nemo_rl_moe.config.loading import read_recipe
from nemo_rl_moe.policy.worker import Worker
from nemo_rl_moe.rehearse.compare import difference
from nemo_rl_moe.spec.layout import Layout
from nemo_rl_moe.spec.resolved import ResolvedConfig
from nemo_rl_moe.trainer.packing import share_step
from nemo_rl_moe.trainer.prepare import prepare
from nemo_rl_moe.types import Request, Sampling
from tests.support import moe_probes, probes
from tests.support.rig import cfg, findings, train_group

SHARD, UMBRELLA = cfg(moe_shard_expert_weights=True), cfg(moe_offload_all_gathers=True)
ALLGATHER, NO_KL = (
    cfg(moe_token_dispatcher_type="allgather"),
    ["loss_fn.reference_policy_kl_penalty=0"],
)
GROUPS = [
    train_group([1, 2, 3], [[4, 5, 6], [7, 8]], [1.0, -0.5]),
    train_group([9, 2], [[4, 5], [1, 8, 3]], [1.0, -2.0]),
]


@pytest.mark.parametrize(
    ("align", "tables", "rows"),
    [
        (
            1,
            [[[2, 3, 1, 1], [0, 2, 5, 6]], [[0, 0, 2, 1], [0, 0, 1, 3]]],
            ["10 11 20 21 22 12 23", "0 13 14 24"],
        ),
        (
            4,
            [[[2, 3, 1, 1], [0, 2, 8, 9]], [[0, 0, 2, 1], [0, 0, 4, 6]]],
            ["10 11 20 21 22 0 0 0 12 23 0 0", "0 0 0 0 13 14 24 0"],
        ),
    ],
)
def test_the_2d_all_to_all_on_a_worked_example(rig, align, tables, rows):
    held, splits = [range(10, 15), range(20, 25)], [[2, 1, 0, 2], [3, 1, 0, 1]]
    found = rig.policy(layout=Layout(2)).each(moe_probes.exchange, held, splits, align)
    assert [rank["table"] for rank in found] == tables
    assert [rank["arrived"] for rank in found] == [list(map(int, text.split())) for text in rows]
    assert [rank["back"] for rank in found] == [
        [splits[0], [0, 2, 3, 3]],
        [splits[1], [0, 3, 4, 4]],
    ]


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_the_round_trip_is_exact_and_each_way_is_the_others_backward(rig, ranks):
    policy = rig.policy(layout=Layout(ranks))

    @settings(max_examples=15, suppress_health_check=list(HealthCheck))
    @given(st.integers(1, 3), st.sampled_from([1, 2, 8]), st.integers(0, 999))
    def round_trip(experts, align, seed):
        splits = np.random.default_rng(seed).choice([0, 0, 1, 5], (ranks, ranks * experts))
        # A row's value names the expert that it is for, its source, and its place there.
        rows = [
            np.repeat(np.arange(len(s)) * 1000, s) + 100 * r + 1 + np.arange(s.sum())
            for r, s in enumerate(splits)
        ]
        for rank, found in enumerate(
            policy.each(moe_probes.exchange, rows, splits.tolist(), align)
        ):
            assert found["returned"] == rows[rank].tolist()
            assert found["gradient"] == (rows[rank] + 100).tolist()
            assert found["gradient_back"] == found["arrived"]
            expected = []
            for expert in range(rank * experts, (rank + 1) * experts):
                own = sorted(
                    value for source in rows for value in source if value // 1000 == expert
                )
                expected += own + [0] * (-len(own) % align if own else align)
            assert found["arrived"] == expected

    round_trip()


def test_one_rank_dispatches_without_reading_a_count_on_the_host(rig):
    assert rig.policy().each(moe_probes.dispatch_without_values) == [((12, 64), (8,), (6, 1, 64))]


def test_shards_are_gathered_and_their_gradients_summed(rig):
    policy = rig.policy(layout=Layout(2))
    for side in (False, True):
        assert policy.each(moe_probes.gather_and_sum, side) == [
            ([1, 2, 3, 4], [11, 22]),
            ([1, 2, 3, 4], [33, 44]),
        ]


@pytest.mark.parametrize("distributed", [True, False])
def test_sharded_training_equals_unsharded_with_clipping_accumulation_and_generation(
    rig, distributed
):
    run = ["policy.max_grad_norm=0.05", *cfg(optimizer__use_distributed_optimizer=distributed)]
    plain, sharded = (
        rig.trace(*run, *more, layout=Layout(2)) for more in ([], [*SHARD, *UMBRELLA])
    )
    assert all(metrics["train/grad_norm"] > 0.05 for metrics in plain.metrics)
    found = difference(plain, sharded)
    assert found.same_samples
    assert max(found.loss, found.grad_norm, found.gradient) <= 1e-5, str(found)


@pytest.mark.parametrize("side", [[], UMBRELLA], ids=["plain", "side"])
def test_layers_that_fit_below_the_steps_peak_are_gathered_once_a_rollout(rig, side):
    five_passes = "policy.generation.max_new_tokens=5", "policy.generation.ignore_eos=true"
    policy = rig.policy(*SHARD, *side, *five_passes, layout=Layout(2))
    assert policy.spec.gathered_layers == (2,)
    requests = [Request(np.arange(3, dtype=np.int32), (0,), range(2))]
    found = [policy.each(moe_probes.weight_gathers, n, requests, Sampling())[0] for n in range(3)]
    assert [gathers for _, gathers in found] == [2 * (5 + 5), 2 * (1 + 5), 2 * (1 + 1)]
    assert found[0][0] == found[1][0] == found[2][0]


def test_resting_bytes_fall_by_the_groups_size(rig):
    def resting(*more):
        policy = rig.policy(
            *more, *cfg(optimizer__use_distributed_optimizer=False), layout=Layout(4)
        )
        policy.train(GROUPS)
        return np.array(policy.each(moe_probes.resting_expert_bytes))

    whole = resting()
    assert whole.min() == 2 * 8 * 3 * 64 * 64 * 4
    np.testing.assert_array_equal(resting(*SHARD) * 4, whole)


def events_of(rig, *overrides, layout, late_rank=None):
    policy = rig.policy(*NO_KL, *overrides, layout=layout)
    if late_rank is not None:
        # NCCL connects in a group's first collective, which waits for every rank.
        policy.train(GROUPS)
    policy.each(moe_probes.watch_gathers, late_rank)
    policy.train(GROUPS)
    return policy.each(moe_probes.gather_events)


@pytest.mark.rotating(core=["stated1-side-2"])
@pytest.mark.parametrize(
    ("stated", "weights", "tokens"),
    [
        ({}, "main", 0),
        ({"moe_offload_all_gathers": True}, "side", 2),
        ({"moe_offload_fsdp_all_gather": True}, "side", 0),
        ({"moe_offload_ep_all_gather": True}, "main", 2),
        ({"moe_offload_all_gathers": True, "moe_offload_fsdp_all_gather": False}, "main", 2),
        ({"moe_offload_all_gathers": True, "moe_offload_ep_all_gather": False}, "side", 0),
    ],
)
def test_each_key_moves_its_gather_and_its_reduce_scatter_to_the_side_channel(
    rig, stated, weights, tokens
):
    """Two layers have four weights and two gathers of tokens.

    Off the side channel, Megatron gathers those itself.
    """
    events, _ = events_of(rig, *SHARD, *ALLGATHER, *cfg(**stated), layout=Layout(4, ep=2))[0]
    for kind in ("gather", "sum"):
        assert sorted(event[1] for event in events if event[0] == kind) == sorted(
            [weights] * 4 + ["side"] * tokens
        )


def test_a_late_peer_does_not_hold_up_the_work_between_a_start_and_its_use(rig):
    (events, times), (late_events, late_times) = events_of(
        rig, *SHARD, *UMBRELLA, layout=Layout(2), late_rank=1
    )
    assert events[:6] == [("gather", "side")] * 4 + [("attention", 0), ("router", 0)]
    assert times[5] < late_times[0] < times[events.index(("gather done",))]
    first_sum, attention = ("sum", "side"), ("attention backward", 1)
    assert events.index(first_sum) < events.index(attention) < events.index(("sum done",))
    assert times[events.index(attention)] < late_times[late_events.index(first_sum)]


def test_shared_experts_and_weight_gradients_run_while_the_tokens_travel(rig):
    one_moe_layer = (
        "policy.model_name=random:deepseek_v3",
        "policy.hf_config_overrides.num_hidden_layers=2",
    )
    options = "policy.precision=bfloat16", "loss_fn.reference_policy_kl_penalty=0"
    policy = rig.policy(*one_moe_layer, *options, layout=Layout(2, ep=2))
    shares = share_step([train_group([1, 2, 3], [[4, 5], [6, 7]], [1.0, -1.0])] * 2, policy.spec)
    events = policy.ranks.call(moe_probes.events_around_the_all_to_all, [(s,) for s in shares])[0]
    backward = ["start", "shared backward", "weight gradient", "weight gradient", "done"]
    assert events == ["start", "shared", "done", *backward]


def test_the_tokens_travel_while_the_router_runs(rig):
    events, _ = events_of(rig, *ALLGATHER, *UMBRELLA, layout=Layout(2, ep=2))[0]
    assert events[1:4] == [("gather", "side"), ("router", 0), ("gather done",)]
    assert (
        events.index(("sum", "side"))
        < events.index(("router backward", 1))
        < events.index(("sum done",))
    )


@pytest.mark.parametrize(
    ("overrides", "reasons"),
    [
        (SHARD, ["no expert has a second copy"]),
        (
            [*SHARD, *cfg(expert_model_parallel_size=1, moe_grouped_gemm=False)],
            ["moe_grouped_gemm is false"],
        ),
        (
            UMBRELLA,
            [
                "no weight gather without moe_shard_expert_weights",
                "the alltoall dispatcher gathers no tokens",
            ],
        ),
        (
            [*ALLGATHER, *cfg(expert_model_parallel_size=1, moe_offload_ep_all_gather=True)],
            ["no tokens are gathered"],
        ),
        ([*SHARD, *UMBRELLA, *ALLGATHER, "cluster.gpus_per_node=4"], []),
    ],
)
def test_a_switch_that_cannot_act_turns_itself_off_and_says_why(overrides, reasons):
    warnings = [finding.message for finding in findings("quickstart", *overrides, level="warning")]
    assert not findings("quickstart", *overrides)
    assert all(reason in warning for reason, warning in zip(reasons, warnings, strict=True))


def test_the_run_says_so_too_and_builds_without_it(rig, caplog):
    prepare(rig.recipe(*SHARD, *UMBRELLA))
    assert "moe_shard_expert_weights = true is switched off: no expert has a second" in caplog.text
    (built,) = rig.policy(*SHARD, *UMBRELLA).each(probes.built_values)
    assert not any(
        value
        for name, value in built
        if name == "moe_shard_expert_weights" or name.endswith("_gather")
    )


def test_explain_traces_a_specific_key_to_the_umbrella():
    backend = explain(
        ResolvedConfig.of(
            read_recipe("quickstart", [*UMBRELLA, *cfg(moe_offload_ep_all_gather=False)])
        )
    )["backend"]
    assert (
        backend["moe_offload_ep_all_gather"]["value"],
        backend["moe_offload_fsdp_all_gather"]["value"],
    ) == (
        False,
        True,
    )
    assert backend["moe_offload_fsdp_all_gather"]["key"].endswith("moe_offload_all_gathers")


def test_load_scaling_changes_the_experts_gradients_and_nothing_else(rig):
    logged = cfg(moe_per_layer_logging=True)
    (metrics, plain), (scaled_metrics, scaled) = (
        rig.policy(*logged, *cfg(moe_gradient_scale=on)).train(GROUPS) for on in (False, True)
    )
    assert metrics["loss"] == scaled_metrics["loss"]
    for name, gradient in plain.items():
        factor, parts = 1.0, name.split(".")
        if "experts" in parts:
            load = metrics[f"expert_load/layer_{parts[2]}"]
            factor = sum(load) / 8 / max(load[int(parts[5])], 1)
        # A GPU's atomics sum in another order each time, which an element near 0 shows as a large
        # relative error.
        noise = 0 if rig.device == "cpu" else 1e-6 * np.abs(gradient * factor).max()
        np.testing.assert_allclose(
            scaled[name], gradient * factor, rtol=1e-6, atol=noise, err_msg=name
        )


def test_mxfp8_is_near_float32_with_every_dispatcher_and_labelled_as_emulated(rig):
    _, exact = rig.policy().train(GROUPS)
    for kind in ("alltoall_2d", "alltoall", "allgather"):
        policy = rig.policy(
            *cfg(moe_expert_precision="mxfp8", moe_token_dispatcher_type=kind),
            layout=Layout(2, ep=2),
        )
        gradients = policy.train(GROUPS)[1]
        error, size = (
            sum(np.square(gradients[n] * k - exact[n]).sum() for n in exact) ** 0.5 for k in (1, 0)
        )
        assert 0.005 < error / size < 0.3, kind
    if rig.device == "cpu":
        assert policy.each(Worker.describe)[0].products == "MXFP8, emulated"
    assert (
        "is emulated"
        in findings("quickstart", *cfg(moe_expert_precision="mxfp8"), level="warning")[0].message
    )
    assert findings("quickstart", *cfg(moe_expert_precision="mxfp8", moe_grouped_gemm=False))
