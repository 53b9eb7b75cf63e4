"""vLLM's rules for `check` on FP8 rollouts: the scales, and the shapes that its kernels take."""

import json
from collections import defaultdict
from collections.abc import Iterator

from nemo_rl_moe.config.inactive import VLLM_CFG
from nemo_rl_moe.engines.vllm.spec import VllmSpec
from nemo_rl_moe.errors import Finding
from nemo_rl_moe.models.families import families
from nemo_rl_moe.models.fp8 import BLOCK, fused_name
from nemo_rl_moe.models.layers import LayerSpec
from nemo_rl_moe.models.mixers import GroupedQueryAttention
from nemo_rl_moe.models.tensors import layer_prefix
from nemo_rl_moe.spec.resolved import ResolvedConfig

_PRECISION = f"{VLLM_CFG}.precision"
_FINEST_EXPERT_BLOCK = 32  # on a GPU, vLLM repeats the experts' scales over finer blocks


def scales(resolved: ResolvedConfig, vllm: VllmSpec) -> Iterator[Finding]:
    key = f"{VLLM_CFG}.pow2_activation_scaling_factors"
    if not (vllm.fp8 and resolved.get(key)):
        return
    if not (vllm.fp8.power_of_two and resolved.get(f"{VLLM_CFG}.use_deep_gemm")):
        yield resolved.at(
            key,
            "is unsupported alone: vLLM has such scales only in DeepGEMM, and then for the weights "
            "too.\n  Set use_deep_gemm=true and pow2_weight_scaling_factors=true, or turn it off.",
            "unsupported",
        )


def blocks(resolved: ResolvedConfig, vllm: VllmSpec) -> Iterator[Finding]:
    """Refuse matrices that vLLM would split or fuse inside a block, which has just one scale."""
    if not vllm.fp8:
        return
    if resolved.model.naming.experts == "interleaved":
        text = f"is unsupported: vLLM loads no FP8 blocks for {resolved.model.family}."
        yield resolved.at(_PRECISION, f"{text} Use bfloat16.", "unsupported")
        return
    if why := families()[resolved.model.family].vllm_limits.no_fp8_weights:
        yield resolved.at(_PRECISION, f"is unsupported: {why}. Use bfloat16.", "unsupported")
        return
    quantised = vllm.fp8.matrices(resolved.layers, resolved.model.naming)
    on_cpu = resolved.get("cluster.device") == "cpu"
    faults: dict[str, str] = {}  # by the keyword that leaves the module out
    for index, layer in enumerate(resolved.layers):
        for module, width, block in _cuts(layer, vllm, on_cpu):
            if width % block and fused_name(layer_prefix(index) + module) in quantised:
                keyword = ".experts" if ".experts." in module else module.partition(".")[2]
                faults.setdefault(keyword, f"{keyword} after {width}")
    if faults:
        keywords = json.dumps([*vllm.fp8.keywords, *faults])
        smaller = ", or use a smaller tensor_parallel_size" if vllm.layout.tp > 1 else ""
        yield resolved.at(
            _PRECISION,
            f"has blocks of {BLOCK} x {BLOCK} values, and vLLM would cut inside one: "
            f"{', '.join(faults.values())}.\n  Leave those unquantised with "
            f"'{VLLM_CFG}.quantization_ignored_layer_kws={keywords}'{smaller}.",
        )


def _cuts(layer: LayerSpec, vllm: VllmSpec, on_cpu: bool) -> Iterator[tuple[str, int, int]]:
    """Yield each module that vLLM cuts or joins, a rank's width of it, and the block's width."""
    layout, mixer = vllm.layout, layer.mixer
    # Where TP is above the number of KV heads, each rank still has a whole one.
    head = mixer.head_width if isinstance(mixer, GroupedQueryAttention) else 0
    joined = defaultdict(list)  # the modules of each matrix that is not split, and their rows
    for linear in layer.linears:
        is_copied = ".shared_experts." in linear.name and layout.copies_shared_experts
        is_whole = not linear.split or is_copied or (linear.experts and layout.ep > 1)
        tp = 1 if is_whole else layout.tp
        if linear.split == "in":
            module, width = linear.parts[0][0], linear.columns // tp
            if linear.experts:
                yield module.format(expert=0), width, BLOCK if on_cpu else _FINEST_EXPERT_BLOCK
            elif tp > 1:
                yield module, width, BLOCK
        elif not linear.experts:
            least = head if linear.name.endswith("linear_qkv") else 0
            for module, rows in linear.parts:
                if tp > 1:
                    yield module, max(rows // tp, least), BLOCK
                else:
                    joined[fused_name(module)].append((module, rows, BLOCK))
    for parts in joined.values():
        yield from parts[:-1]  # the last may end inside a block
