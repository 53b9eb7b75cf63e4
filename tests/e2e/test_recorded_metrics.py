"""Short runs give the metrics in tests/fixtures/metrics, so no refactoring changes a number."""

import json
from pathlib import Path

import pytest

from tests.fixtures.metrics import record

RECORDED = json.loads(Path(record.__file__).with_name("steps.json").read_text())


def assert_same_steps(found, expected):
    """Check every expected metric, within another CPU's rounding. New metrics are allowed."""
    assert len(found) == len(expected)
    for step, recorded in zip(found, expected, strict=True):
        assert step.keys() >= recorded.keys()
        for name, value in recorded.items():
            assert step[name] == pytest.approx(value, rel=1e-4, abs=2e-6), (step["step"], name)


@pytest.mark.usefixtures("shared_cluster")
@pytest.mark.parametrize("name", record.RUNS)
def test_a_run_gives_its_recorded_metrics(name):
    assert_same_steps(record.run(name), RECORDED[name])
