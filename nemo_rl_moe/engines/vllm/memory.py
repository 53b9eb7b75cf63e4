"""vLLM's memory and time, for the planner. A rank holds weights, a workspace and a KV cache."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

from nemo_rl_moe.config.inactive import VLLM_CFG, VLLM_KWARGS
from nemo_rl_moe.engines.vllm.spec import VllmLayout, VllmSpec, padded_vocabulary
from nemo_rl_moe.models.fp8 import BLOCK, fused_name, modules_in
from nemo_rl_moe.models.layers import LayerSpec
from nemo_rl_moe.models.mixers import GroupedQueryAttention
from nemo_rl_moe.models.mlps import DenseMLP
from nemo_rl_moe.models.modules import projection_name
from nemo_rl_moe.models.sandwich import borrows
from nemo_rl_moe.models.weights import Linear
from nemo_rl_moe.planner.case import Case, LayerKind
from nemo_rl_moe.planner.cost import LAYER_SECONDS, WAIT_SECONDS
from nemo_rl_moe.planner.engine import EngineEstimate
from nemo_rl_moe.planner.hardware import GIB, Device
from nemo_rl_moe.planner.memory import (
    BUCKET,
    CPU_PROCESS,
    CUDA_PROCESS,
    GENERATION,
    LAST_UPDATE,
    RUNTIME,
    TRANSFER,
    Stage,
    Terms,
    summed,
)
from nemo_rl_moe.planner.parameters import Counts, mtp_own_parameters
from nemo_rl_moe.spec.capacity import CacheSize
from nemo_rl_moe.spec.layout import Pool, layers_at_once

VLLM_WEIGHTS, VLLM_CACHE = "vLLM weights", "vLLM KV cache"
VLLM_WORKSPACE, VLLM_RUNTIME = "vLLM workspace", "vLLM runtime"
# Allowances, not measurements: vLLM's CUDA context, graphs and NCCL's buffers, which stay while it
# sleeps; and the context of the rank that receives weights for it on a GPU of its own.
_VLLM_CONTEXT, _RECEIVER_CONTEXT = 2 * GIB, GIB
# vLLM's defaults from an H100 up, which bound one forward pass. Lesser GPUs get smaller ones.
_BATCH_TOKENS, _BATCH_SEQUENCES = 16384, 1024
_SAMPLING_BYTES = 12  # for each logit: itself, its probability and its log-probability


@dataclass(frozen=True)
class VllmRank:
    """What one of vLLM's ranks holds. Sizes are in bytes, unless named otherwise."""

    layers: int
    parameters: int
    weights: int
    largest_layer: int  # of which a weight update makes a second copy
    workspace: int
    cache: CacheSize
    max_model_len: int
    tables: int  # the bytes of n-gram tables, which vLLM keeps in host memory

    def sequence(self, tokens: int) -> int:
        return tokens * self.cache.per_token + self.cache.per_slot

    @property
    def one_sequence(self) -> int:
        """The least KV cache that vLLM starts with."""
        return self.sequence(self.max_model_len)

    @property
    def needed(self) -> int:
        return self.weights + self.workspace + self.one_sequence


def batch_limits(vllm: VllmSpec) -> tuple[int, int]:
    """The most tokens and the most sequences in one of vLLM's steps."""
    return (
        vllm.arguments.get("max_num_batched_tokens", _BATCH_TOKENS),
        vllm.arguments.get("max_num_seqs", _BATCH_SEQUENCES),
    )


def _layer_parameters(layer: LayerSpec, layout: VllmLayout) -> int:
    whole = sum(math.prod(each.shape) for each in layer.replicated if each.role != "buffer")
    whole += sum(math.prod(each.shape) for each in layer.per_head) // layout.tp
    return whole + sum(_linear_parameters(layer, linear, layout) for linear in layer.linears)


def _linear_parameters(layer: LayerSpec, linear: Linear, layout: VllmLayout) -> int:
    if linear.experts and layout.ep > 1:
        return math.ceil(linear.experts / layout.ep) * linear.rows * (linear.columns + linear.bias)
    is_copied = ".shared_experts." in linear.name and layout.copies_shared_experts
    rows, columns = linear.local_shape(1 if is_copied else layout.tp)
    mixer = layer.mixer
    if (
        isinstance(mixer, GroupedQueryAttention)
        and linear.name.endswith("linear_qkv")
        and not borrows(mixer)
    ):
        # Where TP is above the number of KV heads, each rank still has a whole one.
        heads = mixer.heads // layout.tp * (1 + mixer.gated) + 2 * max(
            mixer.kv_heads // layout.tp, 1
        )
        rows = heads * mixer.head_width
    return max(linear.experts, 1) * rows * (columns + linear.bias)


def _adapter_parameters(linear: Linear, vllm: VllmSpec) -> int:
    """A rank's room for an unmerged adapter, where each fused part has an A matrix of its own."""
    ep = vllm.layout.ep if linear.experts else 1
    rows, columns = linear.local_shape(1 if ep > 1 else vllm.layout.tp)
    rank = vllm.arguments["max_lora_rank"]
    return max(linear.experts // ep, 1) * rank * (len(linear.parts) * columns + rows)


class VllmEstimate(EngineEstimate):
    remedies: ClassVar = {
        VLLM_WEIGHTS: f"a larger {VLLM_CFG}.tensor_parallel_size or expert_parallel_size",
        VLLM_CACHE: (
            f"a lower {VLLM_CFG}.gpu_memory_utilization, "
            f"or {VLLM_KWARGS}.kv_cache_memory_bytes in its place"
        ),
        VLLM_WORKSPACE: f"a lower {VLLM_KWARGS}.max_num_batched_tokens or max_num_seqs",
        VLLM_RUNTIME: "nothing: every rank of vLLM needs it",
    }

    def __init__(self, case: Case) -> None:
        assert isinstance(case.engine, VllmSpec)
        self.vllm, name = case.engine, "gpu_memory_utilization"
        # vLLM's share of a GPU where that sizes its KV cache, and the key that states it.
        is_sized = "kv_cache_memory_bytes" in self.vllm.arguments
        self.share = None if is_sized else self.vllm.arguments.get(name)
        kwargs = case.settings["policy"]["generation"]["vllm_kwargs"] or {}
        self.share_key = f"{VLLM_KWARGS if kwargs.get(name) else VLLM_CFG}.{name}"
        super().__init__(case, max(case.generation_ranks // self.vllm.layout.engine_size, 1))

    @cached_property
    def ranks(self) -> list[VllmRank]:
        """One rank of each pipeline stage."""
        layout, hidden = self.vllm.layout, self.case.fields.hidden_size
        table = padded_vocabulary(self.case.model.vocab_size) // layout.tp * hidden
        inputs = self.case.model.per_layer_inputs
        per_layer = inputs.parameters(hidden, layout.tp) if inputs else 0
        counts = {kind: _layer_parameters(kind.spec, layout) for kind in set(self.case.layers)}
        layer_bytes = self._layer_bytes(counts)
        ranks, start = [], 0
        for stage, size in enumerate(layout.stages(len(self.case.layers))):
            kinds = self.case.layers[start : start + size]
            layers = layer_bytes[start : start + size]
            start += size
            first, last = stage == 0, stage == layout.pp - 1
            tables = 1 if first and last and self.case.model.tied_embeddings else first + last
            final = sum(math.prod(each.shape) for each in self.case.model.final_weights(hidden))
            ends = tables * table + per_layer + (final if last else 0)
            ngrams = [each.shape for kind in kinds for each in kind.spec.tables]
            drafter = self._drafter_blocks if last else []
            ends += sum(_layer_parameters(block, layout) for block in drafter)
            ends += mtp_own_parameters(self.case) if drafter else 0
            workspace = max(self._pass_bytes(kind.spec) for kind in set(kinds))
            ranks.append(
                VllmRank(
                    layers=size,
                    parameters=sum(counts[kind] for kind in kinds) + ends,
                    weights=sum(layers) + ends * self.vllm.width,
                    largest_layer=max(
                        *layers, max(table if tables else 0, per_layer) * self.vllm.width
                    ),
                    workspace=max(workspace, self._logit_bytes() if last else 0),
                    cache=self.vllm.cache_size([*(kind.spec for kind in kinds), *drafter]),
                    max_model_len=self.vllm.max_model_len,
                    tables=sum(map(math.prod, ngrams)) // layout.tp * self.vllm.width,
                )
            )
        return ranks

    @property
    def _drafter_blocks(self) -> list[LayerSpec]:
        return [kind.spec for kind in self.case.mtp_blocks] * self.vllm.drafts

    def _layer_bytes(self, counts: Mapping[LayerKind, int]) -> list[int]:
        """The bytes of each layer on a rank, given the parameters of each kind of layer."""
        vllm, layers = self.vllm, [kind.spec for kind in self.case.layers]
        sizes = [counts[kind] * vllm.width for kind in self.case.layers]
        quantised = vllm.fp8.matrices(layers, self.case.model.naming) if vllm.fp8 else ()
        saved = vllm.width - 1 - 4 / BLOCK**2  # on each value, which shares a float32 scale
        for index, layer in enumerate(layers if quantised or vllm.unmerged else ()):
            for linear in layer.linears:
                modules = modules_in(index, linear)
                rows = sum(rows for name, rows in modules if fused_name(name) in quantised)
                values = _linear_parameters(layer, replace(linear, bias=False), vllm.layout)
                sizes[index] -= int(values * rows / linear.rows * saved)
                if projection_name(index, linear) in vllm.unmerged:
                    sizes[index] += _adapter_parameters(linear, vllm) * vllm.width
        return sizes

    def _cache_bytes(self, rank: VllmRank, gpu_bytes: int) -> int:
        """The KV cache that the recipe's budget gives, which may be less than one sequence."""
        if stated := self.vllm.arguments.get("kv_cache_memory_bytes"):
            return int(stated)
        if self.case.on_cpu:
            layers = [kind.spec for kind in self.case.layers] + self._drafter_blocks
            return self.vllm.cpu_cache_bytes(self.case.settings, layers, self.case.rollout)
        share = math.ceil(self.vllm.arguments["gpu_memory_utilization"] * gpu_bytes)
        return share - rank.weights - rank.workspace

    def _group_bytes(self, rank: VllmRank) -> int:
        """The KV cache of a prompt's samples on one engine, when all have their assumed length.

        Prefix caching stores the prompt once. A recurrent model's is counted for each sample.
        """
        samples = min(self.case.group, self.replica_sequences)
        is_shared = (
            self.vllm.arguments.get("enable_prefix_caching", True) and not rank.cache.per_slot
        )
        prompts = self.case.prompt * (1 if is_shared else samples) * rank.cache.per_token
        return prompts + samples * rank.sequence(self.case.completion)

    def _pass_bytes(self, layer: LayerSpec) -> int:
        """The hidden states and the MLP's widest tensors, for the most tokens in a forward pass."""
        if isinstance(layer.mlp, DenseMLP):
            mlp = 3 * layer.mlp.width // self.vllm.layout.tp
        else:
            mlp = 2 * self.case.fields.moe_router_topk * layer.hidden
        streams = layer.hidden * self.case.model.stream_count
        return int(batch_limits(self.vllm)[0] * (4 * streams + mlp) * self.vllm.width)

    def _logit_bytes(self) -> int:
        _, sequences = batch_limits(self.vllm)
        if self.case.on_cpu:  # on a CPU, no profiling pass reserves the maximum
            sequences = min(sequences, self.replica_sequences)
        return int(sequences * self.case.model.vocab_size * _SAMPLING_BYTES)

    def moved_to(self, pool: Pool) -> Case | None:
        return (
            None if pool.ranks % self.vllm.server_size else replace(self.case, non_colocated=pool)
        )

    def suits_the_policy(self, longest_episode: int) -> bool:
        return self.case.generation_ranks % self.vllm.server_size == 0

    def stages(self, gpu_bytes: int) -> list[Stage]:
        return [self._stage(rank, gpu_bytes) for rank in self.ranks]

    def _stage(self, rank: VllmRank, gpu_bytes: int) -> Stage:
        """The memory of one pipeline stage. Too small a cache is shown at vLLM's minimum."""
        case, has_receiver = self.case, not self.vllm.colocated
        own, receiver = (CPU_PROCESS,) * 2 if case.on_cpu else (_VLLM_CONTEXT, _RECEIVER_CONTEXT)
        resting = {VLLM_RUNTIME: own, RUNTIME: receiver * has_receiver}
        resting[VLLM_WEIGHTS] = rank.weights
        awake = {
            VLLM_CACHE: max(self._cache_bytes(rank, gpu_bytes), rank.one_sequence),
            VLLM_WORKSPACE: rank.workspace,
        }
        # A rank that gets slices puts them into blank tensors, which take another bucket.
        buckets = 2 if self.vllm.layout.replica_size > 1 else 1
        loading = min(layers_at_once(case.layout.pp), rank.layers) * rank.largest_layer
        update = {VLLM_WORKSPACE: loading, BUCKET: buckets * case.bucket}
        device = {
            GENERATION: summed(resting, awake),
            TRANSFER: summed(resting, {} if self.case.engine_sleeps else awake, update),
        }
        processes = {VLLM_RUNTIME: CUDA_PROCESS, RUNTIME: CUDA_PROCESS * has_receiver}
        processes[VLLM_WEIGHTS] = rank.tables
        processes[LAST_UPDATE] = rank.weights * case.sends_changes_only
        host = {} if self.case.on_cpu else {phase: summed(processes) for phase in device}
        return Stage(rank.layers, rank.parameters, 0, device, host)

    def sequences_at_once(self, gpu_bytes: int) -> int:
        samples = min(self.case.group, self.replica_sequences)
        fitting = min(
            samples * self._cache_bytes(rank, gpu_bytes) // max(self._group_bytes(rank), 1)
            for rank in self.ranks
        )
        return max(min(fitting, batch_limits(self.vllm)[1], self.replica_sequences), 1)

    def seconds(self, whole: Counts, device: Device) -> float:
        """Estimate a rollout's time. Each token reads all weights; CUDA graphs hide launches."""
        ranks, layout, length = (
            self.ranks,
            self.vllm.layout,
            self.case.prompt + self.case.completion,
        )
        together = self.sequences_at_once(device.memory)
        read = sum(rank.weights + together * rank.sequence(length // 2) for rank in ranks)
        per_node = self.case.settings["cluster"]["gpus_per_node"]
        groups = (layout.tp, max(layout.tp, layout.ep))  # of attention, and of the MLP
        waits = sum(WAIT_SECONDS[group <= per_node] for group in groups if group > 1)
        launch = LAYER_SECONDS if self.vllm.arguments["enforce_eager"] else 0
        token = read / device.bandwidth + len(self.case.layers) * (launch + waits)
        return math.ceil(self.replica_sequences / together) * self.case.completion * token

    def whole_gpu(self, policy: Stage, own: list[Stage]) -> Stage:
        if not self.case.engine_sleeps:
            return policy
        vllm = max(own, key=lambda each: (sum(each.device[GENERATION].values()), each.parameters))
        resting = vllm.device[GENERATION]
        asleep = {VLLM_RUNTIME: resting[VLLM_RUNTIME]}

        def on_host(phase: str) -> Terms:
            """The host's memory in a phase. Sleeping weights stay there until a transfer starts."""
            weights = 0 if phase == GENERATION else resting[VLLM_WEIGHTS]
            return summed(policy.host[phase], vllm.host[GENERATION], {VLLM_WEIGHTS: weights})

        return replace(
            policy,
            device={
                phase: summed(terms, vllm.device.get(phase, asleep))
                for phase, terms in policy.device.items()
            },
            host={phase: on_host(phase) for phase in policy.host},
        )

    def too_little_memory(self, gpu_bytes: int) -> str | None:
        if (share := self.share) is None:
            return None
        rank = max(self.ranks, key=lambda each: each.needed)
        if self._cache_bytes(rank, gpu_bytes) >= rank.one_sequence:
            return None
        enough = math.ceil(100 * rank.needed / gpu_bytes) / 100
        fixes = [f"it to {enough:g} or more"] if enough < 1 else []
        fixes.append(f"{VLLM_CFG}.tensor_parallel_size")
        return (
            f"{self.share_key} = {share:g} gives vLLM {share * gpu_bytes / GIB:.1f} GiB, "
            f"and it needs {rank.needed / GIB:.1f}: {rank.weights / GIB:.1f} of weights, "
            f"{rank.workspace / GIB:.1f} of workspace, and {rank.one_sequence / GIB:.1f} for one "
            f"sequence of {self.vllm.max_model_len} tokens. Raise {', or '.join(fixes)}."
        )

    def too_much_memory(self, stages: list[Stage], gpu_bytes: int) -> str | None:
        if (share := self.share) is None:
            return None
        rest, phase = max(
            (sum(terms.values()) - _inside_the_share(stage), phase)
            for stage in stages
            for phase, terms in stage.device.items()
            if VLLM_CACHE in terms
        )
        if share * gpu_bytes + rest <= gpu_bytes:
            return None
        what = "the policy's weights" if self.case.engine_sleeps else "a weight update's buffers"
        most = math.floor(100 * (gpu_bytes - rest) / gpu_bytes) / 100
        lowered = f"Lower it to {most:g} or less" if most > 0 else "No share fits beside them"
        return (
            f"{self.share_key} = {share:g} leaves {(1 - share) * gpu_bytes / GIB:.1f} GiB, and "
            f"{what} and the runtimes take {rest / GIB:.1f} in the {phase} phase. {lowered}."
        )


def _inside_the_share(stage: Stage) -> int:
    terms = stage.device[GENERATION]
    return sum(terms.get(name, 0) for name in (VLLM_WEIGHTS, VLLM_CACHE, VLLM_WORKSPACE))


ESTIMATE = VllmEstimate
