"""Run what the README and the manual show. A run that needs a download or a cluster is checked in its place."""

import contextlib
import re
import shlex
from pathlib import Path

import pytest

from nemo_rl_moe.trainer import launch
from tests.support.commands import run

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def run_line(line):
    command, *arguments = shlex.split(line, comments=True)[1:]
    large = any(re.search(r"(grpo|dapo)-", argument) for argument in arguments[:1])
    if large and command in ("train", "rehearse", "eval"):
        return run("check", arguments[0], *(argument for argument in arguments if "=" in argument))
    shortened = ["grpo.max_num_steps=2"] * (command == "train")
    return run(command, *arguments, *shortened, status=2 if "cannot start" in line else 0)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```" in page.read_text()], ids=lambda page: page.name
)
def test_the_examples_work_in_order_from_an_empty_folder(rig, tmp_path, monkeypatch, page):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(launch, "cluster_for", lambda *_: contextlib.nullcontext(rig.cluster))
    for language, block in re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.S | re.M):
        if named := re.match(r"# ([\w-]+\.\w+)\n", block):
            Path(named[1]).write_text(block)
            if language == "yaml":
                run("check", named[1])
        elif language == "python":
            exec(block, {})
        for line in block.replace("\\\n", "").splitlines() if language == "sh" else ():
            if line.startswith("nemo-rl-moe "):
                run_line(line)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        assert (path := page.parent / (target or page.name)).exists(), target
        if anchor:
            assert anchor in [
                title.lower().replace(" ", "-")
                for title in re.findall(r"^#+ (.*)", path.read_text(), re.M)
            ]
