"""What the report plots from a log folder."""

import json
import re

import pytest

from tests.support.commands import run


def report(tmp_path, write, **columns):
    """The page of a run whose `train/` metrics are `columns`, and its plots by their titles."""
    names, rows = [f"train/{name}" for name in columns], zip(*columns.values(), strict=True)
    steps = [{"step": n, **dict(zip(names, row, strict=True))} for n, row in enumerate(rows, 1)]
    write("run/metrics.jsonl", "".join(json.dumps(step) + "\n" for step in steps))
    run("report", tmp_path / "run", "-o", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    return page, dict(re.findall(r"<figcaption>(.*?)</figcaption>(.*?)</figure>", page, re.S))


def ticks(plot):
    """Every text on the vertical axis, as a number."""
    axis = plot.partition('id="matplotlib.axis_2"')[2]
    return [float(text) for text in re.findall(r">([^<]+)</text>", axis)]


@pytest.mark.parametrize(
    ("values", "low", "high"),
    [
        ([1.01, 1.02, 1.03], 1.01, 1.03),
        ([1.0000001, 1.0000003, 1.0000002], 0.999, 1.001),
        ([1e-9, 2e-9, 3e-9], 1e-9, 3e-9),
        ([1, 2e7, None], 0, 2e7),
    ],
)
def test_an_axis_shows_whole_values_and_does_not_magnify_rounding(
    tmp_path, write, values, low, high
):
    _, plots = report(tmp_path, write, token_mult_prob_error=values)
    found = ticks(plots["Rollout against trainer: token_mult_prob_error"])
    assert found == sorted(set(found))
    assert (found[0], found[-1]) == pytest.approx((low, high), rel=6e-4, abs=0)


def test_only_plots_with_something_to_show_are_drawn(tmp_path, write):
    columns = {"reward": [0.1, 0.2], "reward/format": [1, 1], "reward/right": [0, 0.1]}
    columns |= {"truncation_rate": [0, 0], "reward_errors": [0, 3], "reward_timeouts": [0, 0]}
    _, plots = report(tmp_path, write, **columns, kl=[None, None], loss=[0.1, 0.2])
    assert list(plots) == [
        "Reward",
        "Reward: format",
        "Reward: right",
        "Share of completions that are truncated",
        "Failures: reward errors",
    ]


def test_one_point_is_no_trend_and_a_long_runs_ends_are_means(tmp_path, write):
    page, _ = report(tmp_path, write, loss=[0.5])
    assert "loss 0.500<small>one point, at step 1" in page
    assert "\u2192" not in page
    page, _ = report(tmp_path, write, reward=[0.0, 0.2] * 100)
    assert "reward 0.100 \u2192 0.100<small>means of the first and last 10 steps; noise" in page
    page, _ = report(tmp_path, write, reward=[step / 200 for step in range(200)])
    assert "means of the first and last 10 steps</small>" in page


def test_a_long_runs_plot_keeps_a_spike_of_one_step(tmp_path, write):
    page, plots = report(tmp_path, write, grad_norm=[1.0] * 1001 + [500.0] + [1.0] * 2000)
    assert max(ticks(plots["Gradient norm"])) == 500
    assert "gradient_spike, from step 1002" in page
