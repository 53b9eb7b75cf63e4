"""A pytest plugin that fails a test which skips for a reason that CI does not expect.

Otherwise a tier whose dependency went missing would skip all its tests, and pass.
"""

import re

import pytest

# Each pattern matches a whole reason.
EXPECTED = [
    # The hardware cannot run the test.
    r"this CPU lacks \w+",
    r"needs AVX-512 BF16",
    r"this machine has a GPU",
    r"needs (NVSHMEM|a real GPU)",
    r"vLLM does not run on simulated devices",
    # The test needs other people's files, and was not asked for.
    r"NEMO_RL_MOE_TEST_(DATA|PRETRAINED) is not set",
]


def pytest_addoption(parser):
    parser.addoption(
        "--strict-skips",
        action="store_true",
        help="fail a test that skips for a reason that tests/support/skips.py does not list",
    )


def fail_if_unexpected(report, config):
    if not config.option.strict_skips or not report.skipped or hasattr(report, "wasxfail"):
        return report
    reason = report.longrepr[2].removeprefix("Skipped: ")
    if not any(re.fullmatch(pattern, reason) for pattern in EXPECTED):
        report.outcome = "failed"
        report.longrepr = (
            f"Unexpected skip: {reason}\n"
            "Supply what the test needs, or list the reason in tests/support/skips.py."
        )
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return fail_if_unexpected((yield), item.config)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(collector):
    """A whole module can skip while it is imported."""
    return fail_if_unexpected((yield), collector.config)
