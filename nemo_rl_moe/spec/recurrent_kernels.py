"""The CUDA kernels that recurrent mixers use where they are installed."""

import importlib.util
from typing import NamedTuple

from nemo_rl_moe.models.mixers import GatedDeltaNet, Mamba2


class Kernel(NamedTuple):
    package: str
    module: str
    function: str

    def is_installed(self) -> bool:
        return importlib.util.find_spec(self.module.partition(".")[0]) is not None


KERNELS: dict[type, Kernel] = {
    GatedDeltaNet: Kernel(
        "flash-linear-attention", "fla.ops.gated_delta_rule", "chunk_gated_delta_rule"
    ),
    Mamba2: Kernel("mamba-ssm", "mamba_ssm.ops.triton.ssd_combined", "mamba_chunk_scan_combined"),
}
