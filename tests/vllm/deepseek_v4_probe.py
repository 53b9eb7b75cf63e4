"""Run by vLLM's interpreter: build DeepSeek-V4 on the CPU, update it, and save what it then holds.

The model cannot run here, as its kernels need a GPU or AMX. The one built is the CPU's, which has
the parameters and the tensor names of the GPU's.
"""

import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import torch
from safetensors.torch import load_file, save_file
from vllm.config import set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import registry
from vllm.models.deepseek_v4.cpu.cpu_sparse import DeepseekV4CPUAttention

from nemo_rl_moe.vllm_server import startup, weights

torch.cuda.Event = Mock  # its attention makes some, on any device

registry._run_in_subprocess = lambda function: function()
# As on a GPU, the weights stay as they are loaded.
for method in (UnquantizedLinearMethod, UnquantizedFusedMoEMethod, UnquantizedEmbeddingMethod):
    method.process_weights_after_loading = lambda *_: None
DeepseekV4CPUAttention._wrap_wo_a_process_weights_after_loading = lambda _: None

folder = Path(os.environ["STAND_IN_FOLDER"])
config = startup.build_config(json.load(sys.stdin))
with set_current_vllm_config(config), torch.no_grad():
    init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
    initialize_model_parallel()
    torch.set_default_dtype(torch.bfloat16)
    model = initialize_model(config)
    receiver = weights.BucketReceiver.__new__(weights.BucketReceiver)
    receiver.model, receiver.model_config = model, config.model_config
    receiver.device, receiver.has_base = SimpleNamespace(type="cuda"), True
    sent = load_file(folder / "sent.safetensors")
    receiver.awaited, receiver.later, receiver.policy = set(sent), set(), model
    receiver.recorder = None
    receiver.start_weight_update()
    for name, tensor in sent.items():
        receiver.buffer = tensor.flatten().view(torch.uint8)
        dtype = str(tensor.dtype).removeprefix("torch.")
        entry = name, tensor.shape, dtype, tuple(map(range, tensor.shape)), 0, tensor.nbytes
        receiver.receive_weights(weights.Bucket([entry]))
    receiver.finish_weight_update()
save_file({name: x.clone() for name, x in model.named_parameters()}, folder / "held.safetensors")
