"""Run what the README and the manual show.

Where a run needs a download or a cluster, its recipe is checked instead.
"""

import re
import shlex
from pathlib import Path

import pytest

from nemo_rl_moe.config.keys import key_at
from nemo_rl_moe.config.loading import read_recipe
from tests.support.commands import run
from tests.support.pretrained import download_or_skip

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
_LENGTHS = ("max_num_steps", "max_val_samples")


def shortened(recipe):
    """Overrides with which a recipe of any algorithm trains for two steps."""
    algorithm = read_recipe(recipe, []).algorithm
    return [f"{algorithm.key(name)}=2" for name in _LENGTHS if key_at(algorithm.key(name))]


def run_line(line):
    command, *arguments = shlex.split(line.partition(" > ")[0], comments=True)[1:]
    large = any(re.search(r"(grpo|dapo)-", argument) for argument in arguments[:1])
    if large and command in ("train", "rehearse", "eval", "fetch"):
        return run("check", arguments[0], *(argument for argument in arguments if "=" in argument))
    more = shortened(arguments[0]) if command in ("train", "sft") else []
    return run(command, *arguments, *more, status=2 if "cannot start" in line else 0)


WITH_EXAMPLES = [page for page in PAGES if "```" in page.read_text()]


@pytest.mark.rotating(core=[each.name for each in WITH_EXAMPLES if each.name != "walkthrough.md"])
@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
@pytest.mark.usefixtures("shared_cluster")
def test_the_examples_work_in_order_from_an_empty_folder(tmp_path, monkeypatch, page):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    if page.name == "walkthrough.md":  # it trains this model
        download_or_skip("HuggingFaceTB/SmolLM2-135M-Instruct")
    for language, block in re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.S | re.M):
        if named := re.match(r"\{?# ([\w-]+\.\w+)(?: #\})?\n", block):
            Path(named[1]).write_text(block)
            if language == "yaml":
                run("check", named[1])
        elif language == "python":
            exec(block, {})
        if language == "sh":
            for line in block.replace("\\\n", "").splitlines():
                if line.startswith("nemo-rl-moe "):
                    run_line(line)


@pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / (target or page.name)
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            as_github = [re.sub(r"[^\w -]", "", title).lower() for title in titles]
            assert anchor in [title.replace(" ", "-") for title in as_github]
