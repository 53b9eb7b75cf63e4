"""A pytest plugin that runs the core of the suite and one share of its rotating cases.

`@pytest.mark.rotating` goes on a test, or on one `pytest.param`. On a table,
`@pytest.mark.rotating(core=["id", ...])` names the cases that run every time.
Every test that is marked `slow` rotates too.
"""

import subprocess
import zlib
from collections import defaultdict

import pytest

SHARES = 12
CHOICES = ["all", "core", "commit", *(str(share) for share in range(1, SHARES + 1))]


def pytest_addoption(parser):
    parser.addoption(
        "--share",
        default="all",
        choices=CHOICES,
        help="which rotating cases to run beside the core: all of them, none (core), "
        "the share that the commit's hash chooses, or the share of this number",
    )


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "rotating(core=[]): runs only in its share, unless `core` names the case's id"
    )
    if config.option.share == "commit":
        config.option.share = str(share_of_commit(config.rootpath))


def share_of_commit(folder):
    """The share that HEAD's hash chooses, or the first outside a git checkout."""
    try:
        head = subprocess.check_output(
            ["git", "rev-parse", "HEAD"], cwd=folder, stderr=subprocess.DEVNULL
        )
    except (OSError, subprocess.CalledProcessError):
        return 1
    return int(head, 16) % SHARES + 1


def case_of(item):
    return item.callspec.id if hasattr(item, "callspec") else None


def rotates(item):
    if item.get_closest_marker("slow"):
        return True
    mark = item.get_closest_marker("rotating")
    return mark is not None and case_of(item) not in mark.kwargs.get("core", [])


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem(collector, name):
    """Refuse a core that names no case, or a renamed case would leave the core unnoticed."""
    made = yield
    table = [item for item in made if hasattr(item, "callspec")] if isinstance(made, list) else []
    marks = [mark for item in table for mark in item.iter_markers("rotating")]
    named = {case for mark in marks for case in mark.kwargs.get("core", [])}
    if missing := sorted(named - set(map(case_of, table))):
        raise collector.CollectError(f"{name} has no case {missing[0]!r}, which its core names.")
    return made


def deal(items):
    """Each rotating case's share. A file's cases are dealt in turn, which keeps the shares even."""
    shares, dealt = {}, defaultdict(int)
    for item in filter(rotates, items):
        first = zlib.crc32(item.path.name.encode())
        shares[item] = str((first + dealt[item.path]) % SHARES + 1)
        dealt[item.path] += 1
    return shares


# Before `-k` and `-m` take cases away, so that they change no case's share.
@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if config.option.share == "all":
        return
    others = {item for item, share in deal(items).items() if share != config.option.share}
    config.hook.pytest_deselected(items=[item for item in items if item in others])
    items[:] = [item for item in items if item not in others]


def pytest_terminal_summary(terminalreporter, config):
    if (share := config.option.share).isdigit():
        terminalreporter.line(
            f"Ran the core and share {share} of {SHARES} of the rotating cases. "
            f"To repeat it: make TARGET SHARE={share}, or pytest --share={share}"
        )
