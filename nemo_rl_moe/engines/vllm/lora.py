"""Which of a recipe's LoRA adapters vLLM takes unmerged, and its arguments for them."""

from typing import TYPE_CHECKING, Any

from nemo_rl_moe.config.inactive import VLLM_KWARGS
from nemo_rl_moe.config.schema.marks import as_bool
from nemo_rl_moe.models.families import families
from nemo_rl_moe.models.fp8 import fused_name
from nemo_rl_moe.models.weights import Linear
from nemo_rl_moe.spec.effective import CFG
from nemo_rl_moe.spec.engine import adapted
from nemo_rl_moe.spec.resolved import ResolvedConfig

if TYPE_CHECKING:
    from nemo_rl_moe.engines.vllm.spec import VllmLayout

ENABLE_LORA = f"{VLLM_KWARGS}.enable_lora"
_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # that vLLM can make room for
_KEYS_ARE_VALUES = ["self_attn.q_proj", "self_attn.k_proj"]
_ALWAYS_MERGED = (
    "self_attention.linear_kv_up_proj",  # vLLM decodes with matrices that it derives from this
    "self_attention.in_proj",  # of a recurrent mixer
    "self_attention.out_proj",
)


def unmerged(resolved: ResolvedConfig, layout: "VllmLayout", dtype: str) -> dict[str, Linear]:
    """The projections whose adapters vLLM applies itself, by their names."""
    on_gpu = resolved.get("cluster.device") == "cuda"
    # On a GPU its kernels take 16-bit types only. In float32, merging loses nothing.
    has_kernels = resolved.get(f"{CFG}.peft.dim") <= _RANKS[-1] and not (
        on_gpu and dtype == "float32"
    )
    if not has_kernels or as_bool(resolved.get(ENABLE_LORA)) is False:
        return {}
    if resolved.source and families()[resolved.model.family].vllm_limits.merges_adapters:
        return {}
    projections, on_experts = adapted(resolved), takes_experts(resolved, layout)

    def is_taken(name: str, linear: Linear) -> bool:
        if resolved.model.options.block_choice and linear.name == "self_attention.linear_qkv":
            return False  # vLLM may stack the indexer's projection onto it
        if [module for module, _ in linear.parts] == _KEYS_ARE_VALUES:
            return False  # vLLM copies k_proj's weights to its values, but not k_proj's adapter
        if not linear.experts:
            return linear.name not in _ALWAYS_MERGED
        experts = name.rpartition(".")[0]
        return on_experts and {f"{experts}.linear_fc{n}" for n in (1, 2)} <= projections.keys()

    return {name: linear for name, linear in projections.items() if is_taken(name, linear)}


def takes_experts(resolved: ResolvedConfig, layout: "VllmLayout") -> bool:
    """Whether vLLM can adapt routed experts, given adapters on both of their projections.

    Its kernels for that are Triton's, and expect each rank to hold equally many experts. An idle
    data-parallel engine drops its adapter, though its experts still serve the other engines.
    """
    return (
        resolved.get("cluster.device") == "cuda"
        and layout.dp == 1
        and resolved.fields.num_moe_experts % layout.ep == 0
        and resolved.source is not None
        and resolved.model.naming.experts != "interleaved"
    )


def arguments(resolved: ResolvedConfig, projections: dict[str, Linear]) -> dict[str, Any]:
    """The arguments of `EngineArgs` with which vLLM wraps these projections, and no others."""
    if not projections:
        return {}
    targets = set()
    for linear in projections.values():
        for module, _ in linear.parts:
            names = ["experts"] if linear.experts else [module, fused_name(module)]
            targets |= {name.rpartition(".")[2] for name in names}
    return {
        "enable_lora": True,
        "max_lora_rank": min(rank for rank in _RANKS if rank >= resolved.get(f"{CFG}.peft.dim")),
        "lora_target_modules": sorted(targets),
        # Every family then takes an adapter for each expert, and not one stacked over all.
        "enable_mixed_moe_lora_format": "experts" in targets,
    }
