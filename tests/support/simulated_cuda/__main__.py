"""Run a command on simulated CUDA devices."""

import argparse
import os

from tests.support.simulated_cuda import environment

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--gpus", type=int, choices=range(1, 9), default=1)
parser.add_argument("program")
parser.add_argument("arguments", nargs=argparse.REMAINDER)
args = parser.parse_args()
os.execvpe(args.program, [args.program, *args.arguments], environment(args.gpus))
