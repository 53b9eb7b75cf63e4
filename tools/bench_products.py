"""Time each grouped product by our CPU kernel and by torch's, and show which one is the default.

Use it to check the rule in nemo_rl_moe/cpu/products.py on a new CPU.
"""

import argparse
import json
import os
import statistics
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

from nemo_rl_moe.config import kernel_switches
from nemo_rl_moe.cpu import kernels, onednn, products

OWNERS = ("ours", "torch")


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", choices=("bfloat16", "float32"), default="bfloat16")
    parser.add_argument("--experts", type=int, default=32, help="1 is a dense layer")
    parser.add_argument("--width", type=int, default=1024, help="of each expert's square matrix")
    parser.add_argument(
        "--rows", type=int, nargs="+", default=[4, 16, 32, 256], help="of each expert"
    )
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if min(args.experts, args.width, args.repeats, *args.rows) < 1:
        parser.error("every number must be at least 1")
    if not kernels.exist(dtype := getattr(torch, args.precision)):
        parser.error(f"there are no kernels of ours to compare: {kernels.library(dtype)}")
    return args


def milliseconds(run: Callable[[], object], owner: str) -> float:
    """With every product given to `owner`, however small."""
    with (
        mock.patch.dict(os.environ, {kernel_switches.PRODUCTS: owner}),
        mock.patch.multiple(products, FEW_ROWS=0, LEAST_WORK=0),
    ):
        started = time.perf_counter()
        run()
        return 1000 * (time.perf_counter() - started)


def measure(weight: torch.Tensor, count: int, repeats: int) -> list[dict[str, Any]]:
    rows, gradient = weight.new_empty(2, len(weight) * count, weight.shape[2]).normal_()
    ends = torch.arange(1, len(weight) + 1, dtype=torch.int32) * count
    total = torch.zeros_like(weight)
    runs: dict[str, Callable[[], object]] = {
        "forward": lambda: products.forward(rows, weight, ends),
        "input gradient": lambda: products.input_gradient(gradient, weight, ends),
        "weight gradient": lambda: products.add_weight_gradient(gradient, rows, total, ends),
    }
    if weight.dtype != torch.float32:
        wide = total.float()
        runs["the same into float32"] = lambda: products.add_weight_gradient(
            gradient, rows, wide, ends
        )
    default = "torch" if products.torch_takes(count, weight) else "ours"
    found = []
    for name, run in runs.items():
        # The two take turns, and the first round warms up.
        rounds = [[milliseconds(run, owner) for owner in OWNERS] for _ in range(repeats + 1)]
        medians = map(statistics.median, zip(*rounds[1:], strict=True))
        ms = dict(zip(OWNERS, medians, strict=True))
        found.append({"product": name, "rows": count, "default": default, "ms": ms})
    return found


def main() -> None:
    args = arguments()
    shape = args.experts, args.width, args.width
    weight = torch.randn(shape, dtype=getattr(torch, args.precision))
    found = [line for count in args.rows for line in measure(weight, count, args.repeats)]
    if args.json:
        return print(json.dumps(found, indent=2))
    print(f"{args.precision} weights {list(shape)}, {torch.get_num_threads()} threads")
    print(f"torch's bfloat16 kernel: {onednn.kernel_name() or 'not from oneDNN'}\n")
    print(f"{'':22}{'rows':>6}{'ours, ms':>10}{'torch, ms':>11}{'default':>9}{'its speed-up':>14}")
    for line in found:
        ms, default = line["ms"], line["default"]
        speedup = ms["torch" if default == "ours" else "ours"] / ms[default]
        print(
            f"{line['product']:22}{line['rows']:6}{ms['ours']:10.1f}{ms['torch']:11.1f}"
            f"{default:>9}{speedup:13.2f}x"
        )


if __name__ == "__main__":
    main()
