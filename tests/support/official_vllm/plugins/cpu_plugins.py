"""Plugins for vLLM on a CPU: plain torch in the place of kernels that it lacks, and faults.

The stand-ins replace nothing but a kernel. Building, loading and reloading stay vLLM's own.
"""

import torch
import torch.nn.functional as F
from vllm.lora.layers import fused_moe
from vllm.lora.model_manager import LoRAModelManager
from vllm.model_executor.layers.fused_moe.experts import cpu_moe


def _experts(output, hidden, first, second, weights, chosen):
    """SwiGLU experts, whose matrices `first(expert)` and `second(expert)` give."""
    total = torch.zeros(hidden.shape)
    for expert in chosen.unique().tolist():
        gate, up = F.linear(hidden.float(), first(expert)).chunk(2, dim=1)
        share = (weights * (chosen == expert)).sum(dim=1, keepdim=True)
        total += share * F.linear(F.silu(gate) * up, second(expert))
    output.copy_(total)


def fp8():
    """The AMX kernels. Packing reverses the rows, so weights that miss it give wrong results."""
    try:
        from vllm.model_executor.kernels.linear.fp8.cpu import CPUFp8BlockLinearKernel as Kernel
    except ImportError:  # in vLLM 0.32
        from vllm.model_executor.kernels.linear.scaled_mm.cpu import (
            CPUFp8BlockScaledMMKernel as Kernel,
        )

    def pack(weight):
        return weight.view(torch.uint8).flip(-2).view(weight.dtype)

    def matrix(weight, scales, is_packed=True):
        weight = (pack(weight) if is_packed else weight).float()
        return weight * torch.kron(scales, torch.ones(128, 128))[: len(weight), : weight.shape[1]]

    def linear(hidden, weight, scales, _block, bias, dtype, is_packed):
        result = F.linear(hidden.float(), matrix(weight, scales, is_packed))
        return (result if bias is None else result + bias).to(dtype)

    def experts(output, hidden, w1, w2, weights, chosen, _method, scales1, scales2, *_):
        first, second = lambda e: matrix(w1[e], scales1[e]), lambda e: matrix(w2[e], scales2[e])
        _experts(output, hidden, first, second, weights, chosen)

    Kernel.is_supported = classmethod(lambda *_: (True, None))
    cpu_moe.CPUExpertsFp8._supports_current_device = staticmethod(lambda: True)
    torch.ops._C.convert_weight_packed, torch.ops._C.fp8_scaled_mm_cpu = pack, linear
    cpu_moe.fused_experts_cpu = experts


def expert_lora():
    """Triton's kernel for experts with LoRA. It reads the buffers that vLLM gives that kernel."""
    experts, build = cpu_moe.CPUUnquantizedExperts, LoRAModelManager.__init__

    def apply(self, output, hidden_states, w1, w2, topk_weights, topk_ids, expert_map, **_):
        lora = self._lora_context
        chosen = topk_ids if expert_map is None else expert_map[topk_ids]  # -1 is another rank's

        def adapted(weight, a_stacked, b_stacked):
            pairs = list(zip(a_stacked, b_stacked, strict=True))
            return lambda e: weight[e] + torch.cat([b[0, e] @ a[0, e] for a, b in pairs])

        first = adapted(w1, lora.w13_lora_a_stacked, lora.w13_lora_b_stacked)
        second = adapted(w2, lora.w2_lora_a_stacked, lora.w2_lora_b_stacked)
        _experts(
            output, hidden_states, first, second, topk_weights * (chosen >= 0), chosen.clamp(min=0)
        )

    def with_experts(self, model, *arguments, **named):
        for layer in model.modules():
            if hasattr(layer, "moe_config"):
                layer.moe_config.is_lora_enabled = True
        build(self, model, *arguments, **named)

    experts.supports_lora = staticmethod(lambda: True)
    experts.set_lora_context = fused_moe.LoRAExpertsMixin.set_lora_context
    fused_moe.LoRAExpertsMixin = experts
    experts.process_weights_after_loading = lambda *_: None  # Triton's takes them unpacked
    experts.apply = apply
    LoRAModelManager.__init__ = with_experts


def without_adapters():
    """A fault: the adapter is loaded, and no kernel applies it."""
    from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU

    PunicaWrapperCPU.add_lora_linear = lambda _self, output, *_, **__: output


def without_one_wrapper():
    """A fault: vLLM leaves the attention's output projection unwrapped."""
    matches = LoRAModelManager._match_target_modules
    LoRAModelManager._match_target_modules = lambda self, name: (
        matches(self, name) and not name.endswith("o_proj")
    )


def with_stale_experts():
    """A fault: the second layer's experts keep the weights that they had."""
    from vllm.model_executor.model_loader.reload import layerwise

    copy = layerwise._copy_and_restore_kernel_tensors

    def keep(layer, info):
        is_stale = hasattr(layer, "w13_weight") and ".1." in layer.layer_name
        (layerwise._place_kernel_tensors if is_stale else copy)(layer, info)

    layerwise._copy_and_restore_kernel_tensors = keep
