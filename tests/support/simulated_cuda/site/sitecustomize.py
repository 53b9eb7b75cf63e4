"""Install the simulated devices in any process that imports torch, Ray's workers included.

Python imports this module at its start, when this folder is on PYTHONPATH.
"""

import ctypes
import importlib.machinery
import os
import sys


class AroundTorchsImport:
    def find_spec(self, name, path=None, target=None):
        if name != "torch":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name)
        execute = spec.loader.exec_module

        def exec_module(module):
            ctypes.CDLL(os.environ["NEMO_RL_MOE_SIMULATED_LIBRARY"])
            execute(module)
            importlib.import_module("tests.support.simulated_cuda.runtime").install()

        spec.loader.exec_module = exec_module
        return spec


sys.meta_path.insert(0, AroundTorchsImport())
