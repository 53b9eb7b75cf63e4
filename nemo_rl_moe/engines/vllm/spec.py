"""What a recipe asks of vLLM, including which entries of `vllm_kwargs` are passed on."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from pydantic import TypeAdapter, ValidationError

from nemo_rl_moe.config.inactive import ENGINE, GENERATION, VLLM_CFG
from nemo_rl_moe.config.keys import keys_of
from nemo_rl_moe.config.schema.marks import Flag, PositiveShare, Size
from nemo_rl_moe.config.schema.policy import EngineConfig
from nemo_rl_moe.config.schema.run import Recipe
from nemo_rl_moe.config.schema.vllm import NO_FP8_CACHE
from nemo_rl_moe.config.validation import expectation
from nemo_rl_moe.engines.vllm import drafting, lora
from nemo_rl_moe.engines.vllm.install import (
    PYTHON_VARIABLE,
    has_amx,
    how_to_install,
    why_no_vllm,
    why_not_on_cpu,
)
from nemo_rl_moe.models.families import families
from nemo_rl_moe.models.fp8 import Fp8
from nemo_rl_moe.models.layers import LayerSpec
from nemo_rl_moe.models.mixers import Attention, GatedDeltaNet, Mamba2
from nemo_rl_moe.models.modules import module_names
from nemo_rl_moe.models.sandwich import borrows
from nemo_rl_moe.spec.capacity import CacheSize, cache_budget
from nemo_rl_moe.spec.effective import CFG
from nemo_rl_moe.spec.engine import EngineSpec, TinyEngine, adapted
from nemo_rl_moe.spec.resolved import ResolvedConfig

_FROM_THE_POLICY = "vLLM gets its model from the policy; remove it, and set policy.model_name."
_TOKEN_IDS = "vLLM takes and returns token ids; remove it, and see policy.tokenizer."
_PROCESSES = (
    "We start one process of vLLM for each rank; remove it, "
    f"and set the parallel sizes under {VLLM_CFG}."
)
_SAMPLING = "Sampling follows policy.generation's own keys, such as temperature; remove it."


def _instead(key: str) -> str:
    return f"Remove it, and state {key} instead."


_REFUSED = {
    "model": _FROM_THE_POLICY,
    "load_format": "vLLM gets its weights from the policy, never from a file; remove it.",
    "hf_config_path": _FROM_THE_POLICY,
    "tokenizer": _TOKEN_IDS,
    "skip_tokenizer_init": _TOKEN_IDS,
    "dtype": _instead(f"{VLLM_CFG}.precision"),
    "max_model_len": _instead(f"{VLLM_CFG}.max_model_len"),
    "tensor_parallel_size": _instead(f"{VLLM_CFG}.tensor_parallel_size"),
    "pipeline_parallel_size": _instead(f"{VLLM_CFG}.pipeline_parallel_size"),
    "expert_parallel_size": _instead(f"{VLLM_CFG}.expert_parallel_size"),
    "enable_expert_parallel": _instead(f"{VLLM_CFG}.expert_parallel_size"),
    "prefill_context_parallel_size": _PROCESSES,
    "nnodes": _PROCESSES,
    "node_rank": _PROCESSES,
    "distributed_executor_backend": _PROCESSES,
    "worker_cls": _PROCESSES,
    "logprobs_mode": "The loss needs processed_logprobs, which we set; remove it.",
    "generation_config": _SAMPLING,
    "override_generation_config": _SAMPLING,
    "hf_overrides": _instead("policy.hf_config_overrides") + " That reaches the policy too.",
    "weight_transfer_config": "The placement decides how weights travel; remove it.",
    "enable_sleep_mode": "vLLM sleeps where it shares the policy's GPUs; remove it.",
    "enable_return_routed_experts": _instead("policy.router_replay.enabled"),
    "quantization": f"Remove it. FP8 is the one kind that is built: see {VLLM_CFG}.precision.",
    "speculative_config": (
        "Only method mtp is built, without a model of its own or synthetic acceptance; "
        "set it to null."
    ),
}
# These are harmless while they are false, which is vLLM's default.
_REFUSED_WHEN_ON = {
    "enable_lora": "We turn it on where policy.megatron_cfg.peft needs it; remove it.",
    "enable_eplb": "It moves experts between ranks, where weight updates miss them; remove it.",
    "trust_remote_code": "Only the built-in families run, and they need no such code; remove it.",
}
_UNQUANTISED_CACHES = ("auto", "float16", "bfloat16")
# The arguments that we compute with.
_TYPES: dict[str, Any] = {
    "gpu_memory_utilization": PositiveShare,
    "async_scheduling": Flag,
    "enforce_eager": Flag,
    "enable_prefix_caching": Flag,
    "kv_cache_memory_bytes": Size,
    "max_num_seqs": Size,
    "max_num_batched_tokens": Size,
}


def refusal(name: str, value: Any) -> str | None:
    """Why the entry cannot go to vLLM, with the fix."""
    if name.startswith("data_parallel_"):
        return _PROCESSES
    if name == "kv_cache_dtype" and value not in _UNQUANTISED_CACHES:
        return NO_FP8_CACHE
    return _REFUSED.get(name) or (_REFUSED_WHEN_ON.get(name) if value else None)


def type_problem(name: str, value: Any) -> str | None:
    """What the value should be, as a clause, where it is not."""
    try:
        _typed(name, value)
    except ValidationError as error:
        return expectation(error.errors()[0], None)
    return None


def passed_on(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The entries that vLLM gets. A null withdraws an inherited one."""
    return {
        name: _typed(name, value)
        for name, value in kwargs.items()
        if value is not None and not refusal(name, value) and not type_problem(name, value)
    }


def _typed(name: str, value: Any) -> Any:
    return _adapter(name).validate_python(value, strict=True) if name in _TYPES else value


@cache
def _adapter(name: str) -> TypeAdapter[Any]:
    return TypeAdapter(_TYPES[name])


TP, PP, EP = (f"{VLLM_CFG}.{kind}_parallel_size" for kind in ("tensor", "pipeline", "expert"))
_CPU_BLOCK_TOKENS = 128  # of vLLM's KV cache
# On a GPU, a new shape can make any step compile a Triton kernel while its peers wait. 300 s is
# vLLM's own limit for a step.
_STALL_SECONDS = {"cpu": 20, "cuda": 300}


def padded_vocabulary(tokens: int) -> int:
    """The rows of vLLM's embedding, which TP must divide."""
    return tokens + -tokens % 64


@dataclass(frozen=True)
class VllmLayout:
    """vLLM's parallel sizes. It numbers a replica's ranks with TP fastest, then PP and DP.

    Its experts span TP x DP ranks, so an expert-parallel size above TP adds data-parallel engines
    that step together.
    """

    ranks: int
    tp: int = 1
    pp: int = 1
    ep: int = 1

    @property
    def dp(self) -> int:
        """Engines in a replica, each with requests of its own."""
        return max(self.ep // self.tp, 1)

    @property
    def engine_size(self) -> int:
        return self.tp * self.pp

    @property
    def replica_size(self) -> int:
        return self.engine_size * self.dp

    @property
    def replicas(self) -> int:
        return self.ranks // self.replica_size

    @property
    def copies_shared_experts(self) -> bool:
        """Whether the TP ranks split an MoE layer's tokens, each with the whole shared experts."""
        return self.tp > 1 and self.dp > 1

    def stages(self, layers: int) -> list[int]:
        """Layers in each pipeline stage. Those left over go to the stages before the last."""
        each, left = divmod(layers, self.pp)
        return [each] * (self.pp - left - 1) + [each + 1] * left + [each]

    def __str__(self) -> str:
        named = {"TP": self.tp, "PP": self.pp, "EP": self.ep}
        sizes = " ".join(f"{name}{size}" for name, size in named.items() if size > 1)
        replicas = "1 replica" if self.replicas == 1 else f"{self.replicas} replicas"
        return f"{replicas} ({sizes})" if sizes else replicas


@dataclass(frozen=True)
class VllmSpec(EngineSpec):
    name = "vLLM"
    section = VLLM_CFG
    fp8_keys = (*EngineSpec.fp8_keys, "is_mx", "use_deep_gemm", "pow2_activation_scaling_factors")
    parallel_keys = (TP, PP, EP)
    variables = (PYTHON_VARIABLE,)
    mismatch_advice = (
        "Remove policy.generation.vllm_kwargs that change the model or its kernels, try "
        "vllm_cfg.enforce_eager=true, with LoRA try vllm_kwargs.enable_lora=false, or use "
        "policy.generation.backend=megatron."
    )

    layout: VllmLayout
    # The recipe's arguments of vLLM's `EngineArgs`: `vllm_kwargs`, and what `vllm_cfg` adds.
    arguments: Mapping[str, Any]
    env_vars: Mapping[str, str]
    stall_seconds: float

    @classmethod
    def of(cls, resolved: ResolvedConfig) -> "VllmSpec":
        settings, fields = resolved.settings, resolved.fields
        generation = settings["policy"]["generation"]
        cfg = generation["vllm_cfg"]
        arguments: dict[str, Any] = {
            "gpu_memory_utilization": cfg["gpu_memory_utilization"],
            "enforce_eager": cfg["enforce_eager"],
        }
        if "enable_prefix_caching" in cfg:
            arguments["enable_prefix_caching"] = cfg["enable_prefix_caching"]
        if cfg.get("fp32_lm_head", settings["policy"]["megatron_cfg"]["fp32_lm_head"]):
            arguments["hf_overrides"] = {"head_dtype": "float32"}
        arguments |= passed_on(generation["vllm_kwargs"] or {})
        if speculation := drafting.speculative_config(resolved):
            arguments[drafting.NAME] = speculation
        device = settings["cluster"]["device"]
        if device == "cpu":
            del arguments["gpu_memory_utilization"]
            arguments["enforce_eager"] = True
            if has_mamba(resolved):
                arguments["enable_prefix_caching"] = False
        elif settings["policy"]["router_replay"]["enabled"] and fields.num_moe_experts:
            arguments["enable_prefix_caching"] = True  # it returns routed experts only with that
        total = settings["policy"]["max_total_sequence_length"]
        fp8, longest = Fp8.of(cfg), min(cfg["max_model_len"] or total, total)
        variables = (_fp8_variables(cfg) if fp8 else {}) | (cfg["env_vars"] or {})
        layout = VllmLayout(
            resolved.placement.generation.ranks,
            tp=cfg["tensor_parallel_size"],
            pp=cfg["pipeline_parallel_size"],
            ep=cfg["expert_parallel_size"],
        )
        dtype = "bfloat16" if fp8 else cfg.get("precision", fields.params_dtype)
        unmerged = lora.unmerged(resolved, layout, dtype)
        return cls(
            layout=layout,
            colocated=resolved.placement.non_colocated is None,
            dtype=dtype,
            max_model_len=longest,
            arguments=lora.arguments(resolved, unmerged) | arguments,
            env_vars={
                name: str(int(value) if isinstance(value, bool) else value)
                for name, value in variables.items()
                if value is not None
            },
            stall_seconds=cfg["stall_timeout_seconds"] or _STALL_SECONDS[device],
            fp8=fp8,
            unmerged=frozenset(unmerged),
            drafts=bool(speculation),
            rounds_attention=_how_it_rounds_attention(resolved, longest),
        )

    def replica_of(self, rank: int) -> int:
        """The index of a rank's data-parallel engine, which the driver treats as a replica."""
        return rank // self.layout.engine_size

    @property
    def server_size(self) -> int:
        return self.layout.replica_size

    def placement_clause(self) -> str:
        where = "colocated" if self.colocated else f"on {self.layout.ranks} more"
        return f", with vLLM {where}: {self.layout}"

    def start_clause(self) -> str:
        ranks = "the policy's ranks" if self.colocated else "ranks of its own"
        return f"as {self.layout}, on {ranks}"

    def unread_keys(self, resolved: ResolvedConfig) -> dict[str, str]:
        keys = [ENGINE]
        if (
            resolved.get("cluster.device") == "cpu"
            and "kv_cache_memory_bytes" not in self.arguments
        ):
            # There, buffer_size_gb bounds vLLM's cache too.
            keys = [f"{ENGINE}.{key}" for key in keys_of(EngineConfig) if key != "buffer_size_gb"]
        reason = "it configures the built-in engine, and vLLM generates"
        return dict.fromkeys(keys, reason) | super().unread_keys(resolved)

    def without_merging(self, resolved: ResolvedConfig) -> str:
        if resolved.stated(lora.ENABLE_LORA):
            return f"{lora.ENABLE_LORA}=null"
        peft = resolved.settings["policy"]["megatron_cfg"]["peft"]
        merged = (each for name, each in adapted(resolved).items() if name not in self.unmerged)
        in_layer = {name for each in merged for name in module_names(0, each, peft)}
        names = [name.partition(".0.")[2] for name in in_layer]
        patterns = json.dumps([*peft["exclude_modules"], *sorted(names)])
        return f"{CFG}.peft.exclude_modules={patterns}"

    def extra_hf_config(self, resolved: ResolvedConfig) -> dict[str, Any]:
        config, naming = dict(families()[resolved.model.family].for_vllm), resolved.model.naming
        if self.drafts and resolved.model.mtp:
            config |= resolved.model.mtp.config
        if self.fp8:
            config["quantization_config"] = self.fp8.hf_config(
                resolved.layers, naming, naming.for_vllm
            )
        return config

    def why_unavailable(self, device: str) -> tuple[str, str] | None:
        if why := why_no_vllm(device):
            return why, how_to_install(device)
        if self.fp8 and device == "cpu" and not has_amx():
            emulate = f"Emulate them with {GENERATION}.backend=megatron {ENGINE}.precision=fp8."
            return "vLLM's FP8 kernels need a CPU with AMX", emulate
        return None

    def shrunk(self, resolved: ResolvedConfig, device: str, ranks: int) -> TinyEngine | str:
        if why := why_no_vllm(device) or (device == "cpu" and why_not_on_cpu(resolved.fields)):
            return why
        limits = families()[resolved.model.family].vllm_limits
        if why := limits.no_tiny_model or (device == "cpu" and limits.none_on_cpu):
            return why
        if resolved.model.options.indexer:
            return "vLLM's kernels for sparse latent attention take no tiny model"
        layout = _cut(self.layout, ranks)
        cfg = {
            "tensor_parallel_size": layout.tp,
            "pipeline_parallel_size": layout.pp,
            "expert_parallel_size": layout.ep,
            "gpu_memory_utilization": 0.3,
            "enforce_eager": self.arguments.get("enforce_eager"),
            "env_vars": dict(self.env_vars),
        }
        # The narrowest heads that vLLM's kernels take. On a GPU they need a 16-bit type, too.
        head = 64 if device == "cuda" else 32
        widths = {"head_dim": head, "hidden_size": 4 * head}
        if resolved.fields.multi_latent_attention and device == "cuda":
            widths = {"kv_lora_rank": 512, "qk_rope_head_dim": 64}
            widths |= {"qk_nope_head_dim": 128, "v_head_dim": 128}
        elif resolved.fields.multi_latent_attention:
            widths = {"qk_rope_head_dim": 8, "qk_nope_head_dim": head - 8}
        if choice := resolved.model.options.block_choice:  # its kernels keep the real sizes
            widths |= {"indexer_n_heads": choice.heads, "indexer_head_dim": choice.width}
            widths |= {"indexer_budget": choice.top * choice.every}
            widths |= {"indexer_compress_ratio": choice.every}
        if is_delta_net := isinstance(resolved.model.options.recurrent, GatedDeltaNet):
            widths |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
        values = {
            f"{GENERATION}.backend": "vllm",
            f"{GENERATION}.vllm_cfg": cfg,
            # The others suit the real model's size.
            f"{GENERATION}.vllm_kwargs": {drafting.NAME: self.arguments[drafting.NAME]}
            if self.drafts
            else None,
            "policy.precision": "bfloat16" if device == "cuda" or is_delta_net else "float32",
            **{f"policy.hf_config_overrides.{name}": width for name, width in widths.items()},
        }
        return TinyEngine(f"vLLM as {layout}", layout.ranks, values)

    @property
    def width(self) -> int:
        """Bytes of a weight, an activation or a cached value."""
        return 4 if self.dtype == "float32" else 2

    def cache_size(self, layers: Iterable[LayerSpec]) -> CacheSize:
        """The KV cache's size on one rank. Latents are cached unexpanded, and on every TP rank.

        A window counts as full attention, which it is while a prompt is prefilled.
        """
        values = states = 0
        for mixer in (layer.mixer for layer in layers):
            if isinstance(mixer, Attention):
                values += 0 if borrows(mixer) else mixer.cached_values(self.layout.tp)
            elif mixer:
                states += mixer.state_values // self.layout.tp
        return CacheSize(values * self.width, states * 4)

    def cpu_cache_bytes(self, settings: Recipe, layers: Iterable[LayerSpec], sequences: int) -> int:
        """The KV cache of a CPU rank, which vLLM takes all at once, unless `arguments` size it.

        It holds a step's `sequences` within `buffer_size_gb`, and never fewer than two.
        """
        tokens = self.max_model_len + 2 * _CPU_BLOCK_TOKENS
        sequence = 0
        for mixer in (layer.mixer for layer in layers):
            if isinstance(mixer, Attention):  # there, latents are expanded
                sequence += tokens * mixer.kv_heads * sum(mixer.head_widths) * self.width
            elif mixer:  # a page is as large as a state, also for attention
                sequence += 4 * mixer.state_values * 4
        return max(min(sequence * sequences, cache_budget(settings)), 2 * sequence)


def has_mamba(resolved: ResolvedConfig) -> bool:
    """On a CPU, Mamba-2's kernel returns none of the states that vLLM's prefix cache keeps."""
    return bool(resolved.source) and isinstance(resolved.model.options.recurrent, Mamba2)


def _how_it_rounds_attention(resolved: ResolvedConfig, longest: int) -> str | None:
    if resolved.source is None or resolved.get("cluster.device") == "cpu":
        return None
    if families()[resolved.model.family].vllm_limits.has_fp8_cache:
        return "vLLM keeps this family's KV cache in FP8"
    indexer = resolved.model.options.indexer
    if indexer and longest > indexer.top:
        return f"past {indexer.top} tokens, vLLM's FP8 indexer chooses other keys than ours"
    return None


def _fp8_variables(cfg: Mapping[str, Any]) -> dict[str, Any]:
    """The environment that chooses vLLM's FP8 kernels.

    With its default of E8M0 scales, DeepGEMM would round the weights a second time.
    """
    return {
        "VLLM_USE_DEEP_GEMM": cfg.get("use_deep_gemm"),
        "VLLM_USE_DEEP_GEMM_E8M0": cfg["pow2_activation_scaling_factors"],
    }


def _cut(real: VllmLayout, room: int) -> VllmLayout:
    """Shrink a layout to one replica of at most `room` ranks, with TP, DP and PP at most 2."""
    sizes = []
    for size in (real.tp, real.dp, real.pp):
        sizes.append(2 if size > 1 and room >= 2 else 1)
        room //= sizes[-1]
    tp, dp, pp = sizes
    return VllmLayout(tp * dp * pp, tp, pp, tp * dp if real.ep > 1 else 1)


SPEC = VllmSpec
