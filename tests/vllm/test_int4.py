"""We read packed INT4 as `compressed-tensors` does. That library is in vLLM's environment."""

import subprocess

import pytest
import torch
from safetensors.torch import load_file

from nemo_rl_moe.checkpoint.int4 import dequantise
from nemo_rl_moe.engines.vllm.install import vllm_python

# It imports nothing of vLLM.
COMPRESS = """
import sys, torch
from compressed_tensors.compressors import PackedQuantizationCompressor as Compressor
from compressed_tensors.quantization import QuantizationScheme
from safetensors.torch import save_file

weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32, "symmetric": True}
scheme = QuantizationScheme(targets=["Linear"], weights=weights)
torch.manual_seed(0)
scales = (torch.rand(40, 3) / 4 + 0.1).bfloat16()
weight = torch.randn(40, 96).bfloat16()
stored = Compressor.compress({"weight": weight, "weight_scale": scales}, scheme)
stored["weight"] = Compressor.decompress(stored, scheme)["weight"]
save_file({name: tensor.contiguous() for name, tensor in stored.items()}, sys.argv[1])
"""


@pytest.mark.rotating
def test_the_values_are_the_librarys_bit_for_bit(tmp_path):
    file = tmp_path / "packed.safetensors"
    subprocess.run([vllm_python(), "-c", COMPRESS, file], check=True)
    theirs = load_file(file)
    ours = dequantise(theirs["weight_packed"], theirs["weight_scale"], 32, 96)
    assert torch.equal(ours.bfloat16(), theirs["weight"])
    assert len((ours / theirs["weight_scale"].repeat_interleave(32, 1)).unique()) == 16
