"""Draw one metric of a run as an SVG file for the docs.

python tools/plot_curve.py LOG_DIR KEY OUT
"""

import sys
from pathlib import Path

from nemo_rl_moe.report import charts
from nemo_rl_moe.report.runs import read_run

if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    _, folder, key, out = sys.argv
    series = read_run(Path(folder)).series(key)
    Path(out).write_text(charts.lines([series], key), encoding="utf-8")
