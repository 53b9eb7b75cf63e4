"""Try the CUDA path on this machine's GPU, and write what happened to one Markdown file.

It uses neither Ray nor a download. Exit status 1 means that a part failed, and 2 that there is no
GPU. This file needs the standard library alone.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
import zipfile
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# Each part's title, and the largest share of the time that it may take. The last gets what is left.
PARTS = {
    "machine": ("The machine", 0.15),
    "quickstart": ("The quickstart, in process, in bfloat16", 0.2),
    "wide": ("Qwen3-30B-A3B's widths, 4 layers, random weights", 0.3),
    "kernels": ("Each fused kernel against the plain operations", 0.15),
    "step": ("A training step of that wide model, against Transformers", 0.35),
    "layer": ("The MoE layer, forward and backward", 0.15),
    "memory": ("`plan` against measured memory", 0.15),
    "tests": ("`tests/gpu`", 1.0),
}
NO_GPU, _GRACE_SECONDS, _LOG_LINES = 2, 10, 60


@dataclass(frozen=True)
class Outcome:
    title: str
    status: int | None  # None where it ran out of time
    seconds: float
    markdown: str
    log: str

    @property
    def verdict(self) -> str:
        if self.status is None:
            return "OUT OF TIME"
        return f"FAILED with exit status {self.status}" if self.status else "passed"

    def section(self) -> str:
        tail = textwrap.indent("\n".join(self.log.splitlines()[-_LOG_LINES:]), "    ")
        ending = f"\n{self.verdict}. The end of its output:\n\n{tail}\n" if self.status != 0 else ""
        return f"\n## {self.title}\n\n{self.markdown}{ending}"


def unpack_wheels(wheels: Path, into: Path) -> None:
    """Unpack all the wheels, or none where this Python has every one of those packages.

    They are never taken in part, as their versions go together.
    """
    files = sorted(wheels.glob("*.whl"))
    if not all(any(metadata.distributions(name=file.name.partition("-")[0])) for file in files):
        for file in files:
            with zipfile.ZipFile(file) as wheel:
                wheel.extractall(into)


def run_part(name: str, seconds: float, shrunk: bool, scratch: Path) -> Outcome:
    """Run a part in its own process, so that a crash or a hang costs the other parts nothing."""
    folder, started = scratch / name, time.monotonic()
    folder.mkdir()
    markdown, log = folder / "part.md", folder / "log"
    markdown.touch()
    path = os.pathsep.join(
        filter(None, [str(ROOT), str(scratch / "packages"), os.environ.get("PYTHONPATH")])
    )
    command = [sys.executable, "-u", ROOT / "tools" / "gpu_report_parts.py", name, markdown]
    if shrunk:
        command.append("--shrunk")
    with log.open("wb") as output:
        environment = os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1"}
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            env=environment,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    status = None
    try:
        status = process.wait(max(seconds - _GRACE_SECONDS, 0))
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGINT)  # it then reports how far it came
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(min(_GRACE_SECONDS, seconds))
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    texts = (file.read_text(encoding="utf-8", errors="replace") for file in (markdown, log))
    return Outcome(PARTS[name][0], status, time.monotonic() - started, *texts)


def report(outcomes: list[Outcome], shrunk: bool) -> str:
    note = "Every workload was shrunk, so the figures say nothing of speed.\n\n" if shrunk else ""
    rows = "".join(f"| {each.title} | {each.verdict} | {each.seconds:.0f} |\n" for each in outcomes)
    summary = (
        f"# nemo-rl-moe GPU report\n\n{note}| Part | Outcome | Seconds |\n|---|---|---|\n{rows}"
    )
    return summary + "".join(each.section() for each in outcomes)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--minutes", type=float, default=8, help="for all parts together")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument(
        "--shrunk", action="store_true", help="tiny workloads, to try this command itself"
    )
    parser.add_argument(
        "--wheels", type=Path, default=ROOT / "offline-wheels", help="from `make offline-wheels`"
    )
    args = parser.parse_args()
    seconds, started, outcomes = 60 * args.minutes, time.monotonic(), []
    try:
        args.out.touch()
    except OSError as error:
        parser.error(f"--out {args.out} cannot be written ({error.strerror})")
    with tempfile.TemporaryDirectory() as scratch:
        unpack_wheels(args.wheels, Path(scratch) / "packages")
        for name in (name for name in PARTS if name == "machine" or name in args.only):
            left = seconds - (time.monotonic() - started) - 2  # to write the file and clean up
            allowed = min(PARTS[name][1] * seconds, left)
            last = run_part(name, allowed, args.shrunk, Path(scratch))
            outcomes.append(last)
            args.out.write_text(report(outcomes, args.shrunk), encoding="utf-8")
            if name == "machine" and last.status == NO_GPU:
                print(f"error: {last.log.splitlines()[-1]}", file=sys.stderr)
                return NO_GPU
            print(f"{last.title}: {last.verdict}, {last.seconds:.0f} s", flush=True)
    print(f"The report is in {args.out}.")
    return int(any(each.status != 0 for each in outcomes))


if __name__ == "__main__":
    sys.exit(main())
