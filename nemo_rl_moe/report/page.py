"""Put the page together. Whatever came from a model or a user passes through `_text`."""

import html
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from nemo_rl_moe.config.validation import show
from nemo_rl_moe.errors import InputError, inert
from nemo_rl_moe.report import charts
from nemo_rl_moe.report.runs import Run

_PLOTS = {
    "train/reward": "Reward",
    "validation/accuracy": "Validation accuracy",
    "train/mean_gen_tokens_per_sample": "Completion length",
    "train/approx_entropy": "Entropy",
    "train/kl": "KL to the reference",
    "train/grad_norm": "Gradient norm",
}
_PHASES = {
    "generation": "generation",
    "rewards": "reward_calculation",
    "training": "policy_training",
}
_SAMPLED_STEPS = 4
_HEAD = """<!doctype html>
<html lang="en"><head><meta charset="utf-8"><title>nemo-rl-moe report</title>
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1c1c1c; background: #fff; max-width: 82em; margin: auto;
  padding: 1em 1.5em; }
h2 { margin-top: 1.6em; } h3, figcaption { font-size: 1em; font-weight: 600; overflow-wrap: anywhere; }
.plots { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(22em, 100%), 1fr)); gap: 1em 1.5em; }
figure { margin: 0; } svg { width: 100%; height: auto; } figure p { color: #666; }
.wide { overflow-x: auto; } table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { text-align: left; vertical-align: top; padding: .3em 1.2em .3em 0; border-bottom: 1px solid #e5e5e5; }
samp { display: block; white-space: pre-wrap; overflow-wrap: anywhere; font-size: .85em; min-width: 6em;
  max-height: 14em; overflow-y: auto; }
i { display: inline-block; width: .8em; height: .8em; margin-right: .4em; border-radius: 50%; }
</style></head><body><h1>Training report</h1>
"""


def _text(value: Any) -> str:
    return html.escape(inert(show(value)))


def _label(index: int, run: Run) -> str:
    return f'<i style="background:{charts.colour(index)}"></i>{index + 1}. {_text(run.name)}'


def _table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>\n" for row in rows)
    return f'<div class="wide"><table><tr>{"".join(f"<th>{cell}</th>" for cell in header)}</tr>\n{body}</table></div>'


def _figure(caption: str, content: str) -> str:
    return f"<figure><figcaption>{caption}</figcaption>{content}</figure>"


def _mean(run: Run, key: str) -> float:
    return fmean(run.series(key)[1] or [0])


def _overview(runs: Sequence[Run]) -> str:
    def change(run: Run, key: str) -> str:
        return (
            f"{values[0]:.3f} &rarr; {values[-1]:.3f}"
            if (values := run.series(key)[1])
            else "&ndash;"
        )

    rows = (
        [
            _label(index, run),
            _text(run.recipe.get("policy.model_name", "")),
            _text(run.steps[-1]["step"]),
            change(run, "train/reward"),
            change(run, "validation/accuracy"),
            f"{_mean(run, 'timing/train/total_step_time'):.3g}",
        ]
        for index, run in enumerate(runs)
    )
    return _table(["Run", "Model", "Steps", "Reward", "Validation", "Seconds a step"], rows)


def _differences(runs: Sequence[Run]) -> Iterator[str]:
    keys = dict.fromkeys(key for run in runs for key in run.recipe if key != "logger.log_dir")
    values = {
        key: [_text(run.recipe[key]) if key in run.recipe else "&ndash;" for run in runs]
        for key in keys
    }
    if rows := [[_text(key), *each] for key, each in values.items() if len(set(each)) > 1]:
        yield "<h2>Where the recipes differ</h2>" + _table(
            ["Key", *map(_label, range(len(runs)), runs)], rows
        )


def _curves(runs: Sequence[Run]) -> Iterator[str]:
    parts = {
        key: f"Reward: {_text(key.split('/', 2)[2])}"
        for run in runs
        for key in run.keys("train/reward/")
    }
    sources = (key for run in runs for key in run.keys("validation/accuracy/"))
    parts |= {key: f"Validation accuracy: {_text(key.split('/', 2)[2])}" for key in sources}
    for key, title in (_PLOTS | parts).items():
        by_run = [run.series(key) for run in runs]
        yield _figure(
            title,
            charts.lines(by_run)
            if any(steps for steps, _ in by_run)
            else "<p>No run logged it.</p>",
        )
    times = [
        {name: _mean(run, f"timing/train/{key}") for name, key in _PHASES.items()} for run in runs
    ]
    for run, seconds in zip(runs, times, strict=True):
        seconds["other"] = max(
            _mean(run, "timing/train/total_step_time") - sum(seconds.values()), 0
        )
    yield _figure("Time by phase", charts.phases(times))


def _samples(index: int, run: Run) -> str:
    """Of a few steps from first to last, and of the last validation."""
    steps = sorted({sample["step"] for sample in run.samples})
    chosen = {steps[(len(steps) - 1) * at // (_SAMPLED_STEPS - 1)] for at in range(_SAMPLED_STEPS)}
    chosen |= {
        max((s["step"] for s in run.samples if s.get("split") == "validation"), default=None)
    }
    rows = (
        [
            _text(f"{sample['step']} {sample.get('split', '')}"),
            *(
                f"<samp>{_text(sample.get(name, ''))}</samp>"
                for name in ("prompt", "completion", "answer")
            ),
            _text(
                round(reward, 3) if isinstance(reward := sample.get("reward"), float) else reward
            ),
        ]
        for sample in run.samples
        if sample["step"] in chosen
    )
    return f"<h3>{_label(index, run)}</h3>" + _table(
        ["Step", "Prompt", "Completion", "Answer", "Reward"], rows
    )


def page(runs: Sequence[Run]) -> str:
    maps = [
        _figure(_label(index, run), charts.heat_map(run.load))
        for index, run in enumerate(runs)
        if run.load
    ]
    samples = [_samples(index, run) for index, run in enumerate(runs) if run.samples]
    parts = [_overview(runs), '<h2>Curves</h2><div class="plots">', *_curves(runs), "</div>"]
    parts += (
        ['<h2>Expert load in the last step</h2><div class="plots">', *maps, "</div>"]
        if maps
        else []
    )
    parts += _differences(runs)
    parts += ["<h2>Samples</h2>", *samples] if samples else []
    return _HEAD + "\n".join(parts) + "\n</body></html>\n"


def write_page(runs: Sequence[Run], out: Path) -> None:
    """It replaces an earlier report, and nothing else."""
    try:
        if (
            out.is_file()
            and out.stat().st_size
            and b"<title>nemo-rl-moe report" not in out.read_bytes()[:200]
        ):
            raise InputError(f"{out} exists, and is not a report. Name another file with --out.")
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text(page(runs), encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise InputError(
            f"{out} cannot be written: {error.strerror}. Name another file with --out."
        ) from None
