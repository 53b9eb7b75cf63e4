"""Choose what the report shows, and render it with the template beside this file."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jinja2

from nemo_rl_moe.config.validation import show
from nemo_rl_moe.errors import InputError, inert
from nemo_rl_moe.report import charts
from nemo_rl_moe.report.runs import Run

_AGE = "train/trajectory_age_max"
# A plot is shown if a run has logged its metric.
_PLOTS = {
    "train/reward": "Reward",
    "train/teacher_kl": "KL to the teacher",
    "train/loss": "Loss",
    "train/accuracy": "Accuracy",
    "validation/accuracy": "Validation accuracy",
    "validation/loss": "Validation loss",
    "train/rewards_chosen_mean": "Reward of the chosen answer",
    "train/rewards_rejected_mean": "Reward of the rejected answer",
    "train/critic/loss": "Critic: loss",
    "train/critic/explained_var": "Critic: explained variance",
    "train/mean_gen_tokens_per_sample": "Completion length",
    "train/truncation_rate": "Share of completions that are truncated",
    "train/approx_entropy": "Entropy",
    "train/kl": "KL to the reference",
    "train/grad_norm": "Gradient norm",
    "train/token_mult_prob_error": "Rollout against trainer: token_mult_prob_error",
    "train/reward_std": "Reward: standard deviation",
    "train/groups_without_signal": "Share of groups without signal",
    "train/advantage_min": "Advantage: least",
    "train/advantage_max": "Advantage: greatest",
    "train/expert_load_max": "Busiest expert's load over the mean",
    "train/turns_mean": "Turns an episode",
    _AGE: "Trajectory age: greatest",
    "train/trajectory_age_mean": "Trajectory age: mean",
    "timing/train/generation_idle_share": "Idle share: generation",
    "timing/train/training_idle_share": "Idle share: training",
}
# These count what should not happen, and are shown if it has.
_PLOTS_UNLESS_ZERO = {
    "train/unscored": "Failures: share of episodes that are unscored",
    "validation/unscored": "Failures: share that are unscored in validation",
    "train/reward_errors": "Failures: reward errors",
    "train/reward_timeouts": "Failures: reward timeouts",
    "train/tool_errors": "Failures: tool errors",
    "train/environment_errors": "Failures: environment errors",
    "train/agent_errors": "Failures: agent errors",
    "train/refused_requests": "Failures: requests that the endpoint refused",
    "train/skipped_steps": "Failures: updates skipped",
    "train/out_of_turns": "Episodes out of turns",
    "train/out_of_tokens": "Episodes out of tokens",
    "train/routing_disagreement": "Rollout against trainer: share of routes that differ",
    "train/indexer_disagreement": "Rollout against trainer: share of chosen keys that differ",
    "train/experts_unused": "Share of experts that are unused",
}
# These metrics are followed by a plot for each reward or validation source logged below them.
_PLOTS_BY_NAME = ("train/reward", "validation/accuracy")
_PHASES = {
    "generation": "generation",
    "rewards": "reward_calculation",
    "training": "policy_training",
}
_SAMPLED_STEPS = 4
_MOST_MESSAGES = 100
_TITLE_TAG = b"<title>nemo-rl-moe report"


def _finalize(value: Any) -> Any:
    """Mask a value's secrets and spell out its control characters. Jinja then escapes it.

    Markup passes unchanged: that is the output of a macro, or a chart that the template marks safe.
    """
    return value if hasattr(value, "__html__") else inert(show(value))


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("nemo_rl_moe", "report"),
    autoescape=True,
    finalize=_finalize,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)


def _titles(runs: Sequence[Run]) -> dict[str, str]:
    """The title of each metric's plot, in the page's order."""
    titles = {}
    for metric, title in _PLOTS.items():
        titles[metric] = title
        for key in (key for run in runs for key in run.keys) if metric in _PLOTS_BY_NAME else ():
            if key.startswith(f"{metric}/"):
                titles[key] = f"{title}: {key.removeprefix(f'{metric}/')}"
    if all(run.headline != "loss" for run in runs):  # it would not measure progress
        del titles["train/loss"]
    for key, title in _PLOTS_UNLESS_ZERO.items():
        if any(run.mean(key) for run in runs):
            titles[key] = title
    return titles


def _curves(runs: Sequence[Run]) -> Iterator[tuple[str, str]]:
    """Yield the title and the SVG of each plot that has something to show."""
    marks = [run.findings[0].step if run.findings else None for run in runs]
    last_step = max(run.last_step for run in runs)
    for key, title in _titles(runs).items():
        by_run = [run.series(key) for run in runs]
        if any(steps for steps, _ in by_run):
            yield title, charts.lines(by_run, marks=marks, last_step=last_step)
    if any(run.mean("timing/train/total_step_time") for run in runs):
        yield "Time by phase", charts.phases([_seconds_by_phase(run) for run in runs])


def _change(run: Run, key: str) -> tuple[str, str]:
    """How a metric began and ended, and what those figures rest on. One point shows no change."""
    steps, values = run.series(key)
    if len(steps) < 2:
        return (f"{values[0]:.3f}", f"one point, at step {steps[0]}") if steps else ("\u2013", "")
    count = 1 if key.startswith("validation/") else min(max(len(steps) // 10, 1), 10)
    first, last = sum(values[:count]) / count, sum(values[-count:]) / count
    basis = f"means of the first and last {count} steps"
    if count == 1:
        basis = f"at steps {steps[0]} and {steps[-1]}"
    if key.startswith("train/") and abs(last - first) < 4 * run.curves[key].noise() / count**0.5:
        basis += "; noise could explain the change"
    return f"{first:.3f} \u2192 {last:.3f}", basis


def _seconds_by_phase(run: Run) -> dict[str, float]:
    seconds = {name: run.mean(f"timing/train/{key}") for name, key in _PHASES.items()}
    if run.series(_AGE)[0]:  # in an asynchronous run, count only the time that training waited
        seconds |= {"generation": run.mean("timing/train/exposed_generation"), "rewards": 0.0}
    seconds["other"] = max(run.mean("timing/train/total_step_time") - sum(seconds.values()), 0)
    return seconds


def _differing_keys(runs: Sequence[Run]) -> list[str]:
    """List the recipe keys whose values differ between the runs, apart from the log folder."""

    def differs(key: str) -> bool:
        return len({show(run.recipe[key]) if key in run.recipe else None for run in runs}) > 1

    keys = dict.fromkeys(key for run in runs for key in run.recipe)
    return [key for key in keys if key != "logger.log_dir" and differs(key)]


def _chosen_samples(run: Run) -> list[dict[str, Any]]:
    """Pick the samples of a few evenly spaced steps, and of the last validation."""
    steps = sorted({sample["step"] for sample in run.samples})
    chosen = {steps[(len(steps) - 1) * at // (_SAMPLED_STEPS - 1)] for at in range(_SAMPLED_STEPS)}
    validated = [sample["step"] for sample in run.samples if sample.get("split") == "validation"]
    if validated:
        chosen.add(max(validated))
    return [sample for sample in run.samples if sample["step"] in chosen]


def _chosen_messages(run: Run) -> list[dict[str, Any]]:
    """The latest warnings and errors."""
    return [each for each in run.messages if each.get("level") != "info"][-_MOST_MESSAGES:]


def page(runs: Sequence[Run]) -> str:
    return _TEMPLATES.get_template("page.html.jinja").render(
        runs=runs,
        colour=charts.colour,
        change=_change,
        messages={index: said for index, run in enumerate(runs) if (said := _chosen_messages(run))},
        curves=list(_curves(runs)),
        heat_maps={index: charts.heat_map(run.load) for index, run in enumerate(runs) if run.load},
        differing_keys=_differing_keys(runs),
        samples={index: _chosen_samples(run) for index, run in enumerate(runs) if run.samples},
    )


def write_page(runs: Sequence[Run], out: Path) -> None:
    """Write the report to `out`. It may replace an earlier report, but no other file."""
    try:
        if out.is_file() and out.stat().st_size and _TITLE_TAG not in out.read_bytes()[:200]:
            raise InputError(f"{out} exists, and is not a report. Name another file with --out.")
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text(page(runs), encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise InputError(
            f"{out} cannot be written: {error.strerror}. Name another file with --out."
        ) from None
