"""Run single definitions of NeMo RL's source, without the modules that its files import."""

import __future__

import ast
from types import SimpleNamespace
from unittest.mock import Mock

import torch


def definitions(outside_data, files, names, **used):
    """Execute the functions and classes called `names` in these files of its `algorithms/`.

    `used` has the further global names that they need.
    """
    markers = dict.fromkeys(("LossType", "LossInputType", "MetricNormalizer"), Mock())
    scope = {"torch": torch, "LossFunction": object, **markers, **used}
    for file in (outside_data / "nemo-rl-source/algorithms" / name for name in files):
        tree = ast.parse(file.read_text())
        tree.body = [node for node in tree.body if getattr(node, "name", None) in names]
        exec(compile(tree, file, "exec", __future__.annotations.compiler_flag), scope)
    return SimpleNamespace(**{name: scope[name] for name in names})
