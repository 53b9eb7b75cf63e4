"""Our backend of vLLM's weight-transfer interface: buckets in a buffer shared with the rank.

It loads through vLLM's layerwise reload, which turns each layer into its kernel's format again.
`load_weights` on the live model would skip that.
"""

import contextlib
import functools
import math
import mmap
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import rebuild_cuda_tensor
from vllm.distributed import get_tensor_model_parallel_rank, get_tensor_model_parallel_world_size
from vllm.distributed.weight_transfer.base import WeightTransferEngine
from vllm.model_executor.layers.quantization.kv_cache import KVCacheScaleParameter
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader.reload import (
    finalize_layerwise_reload,
    initialize_layerwise_reload,
)
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
from vllm.model_executor.model_loader.reload.meta import materialize_layer

from nemo_rl_moe.vllm_server.adapter import unwrapped
from nemo_rl_moe.vllm_server.drafter import without_borrowed_modules
from nemo_rl_moe.vllm_server.ngram_tables import without_ngram_tables
from nemo_rl_moe.vllm_server.reads import ReadRecorder

_OF_AN_EXPERT = re.compile(r"(.*\.experts\.\d+)\.(gate|up|down)_proj\.(weight|bias)")


class GptOssTensors:
    """Converts GPT-OSS's tensors to the names and layout that vLLM's loader expects."""

    def __init__(self, live: Mapping[str, Tensor]) -> None:
        """Keep `live`, the model's parameters from before the reload."""
        self.live = live
        self.gates: dict[str, Tensor] = {}  # whose up projection may come in the next bucket

    def converted(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in tensors:
            if name.endswith(".sinks"):
                self._write_sinks(name, tensor)
            if not (match := _OF_AN_EXPERT.fullmatch(name)):
                yield name, tensor
                continue
            expert, projection, kind = match.groups()
            if projection == "gate":
                self.gates[f"{expert}.{kind}"] = tensor.clone()
            elif projection == "up":
                gate = self.gates.pop(f"{expert}.{kind}")
                interleaved = torch.stack([gate, tensor], dim=1).flatten(0, 1)
                yield f"{expert}.w13_{kind}", interleaved.t()
            else:
                yield f"{expert}.w2_{kind}", tensor.t()

    def _write_sinks(self, name: str, tensor: Tensor) -> None:
        """Write attention sinks to the live parameter, as vLLM would copy them to a placeholder."""
        if (own := self.live.get(name.replace(".self_attn.", ".attn."))) is not None:
            own.copy_(tensor.split(len(own))[get_tensor_model_parallel_rank()])


class DeepseekV4Tensors:
    """Loads what a layerwise reload of vLLM's DeepSeek-V4 would lose."""

    def __init__(self, live: Mapping[str, Tensor]) -> None:
        self.sinks = {name: each for name, each in live.items() if name.endswith(".attn_sink")}

    def converted(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """Write sinks to the live parameters, whose padding must last, and yield the rest."""
        for name, tensor in tensors:
            if not name.endswith(".attn_sink"):
                yield name, tensor
            elif (own := self.sinks.get(f"model.{name}")) is not None:
                parts = tensor.chunk(get_tensor_model_parallel_world_size())
                own[: len(parts[0])].copy_(parts[get_tensor_model_parallel_rank()])

    @staticmethod
    @contextlib.contextmanager
    def deriving_afterwards(model: Any) -> Iterator[None]:
        """Derive the first hyper-connection's summed matrix once the reload has ended.

        vLLM 0.32 would do it after each bucket, from placeholders, and 0.36 not at all.
        """
        derive = model.process_weights_after_loading
        vars(model)["process_weights_after_loading"] = lambda: None
        yield
        del vars(model)["process_weights_after_loading"]
        derive()


@dataclass
class Update:
    names: list[str]  # of every tensor that must come
    lora_scale: float
    of_drafter: list[str]  # the names of the drafter's tensors, for speculative decoding
    is_dry: bool  # the tensors are zeros, and serve to find which slices this rank reads
    memory_file: int | None = None  # the buffer on a CPU
    cuda_ipc: dict[str, Any] | None = None  # or on a GPU: `rebuild_cuda_tensor`'s arguments


@dataclass
class Bucket:
    entries: list[Any]  # each `Entry` of `transfer.buckets`, as a plain tuple


def _name_weight_loaders(model: torch.nn.Module) -> None:
    """Give each `partial` weight loader, as in MiniMax's norms, the name that the reload reads."""
    for parameter in model.parameters():
        if isinstance(loader := getattr(parameter, "weight_loader", None), functools.partial):
            vars(loader)["__name__"] = loader.func.__name__


def _in_a_blank(values: Tensor, shape: tuple[int, ...], box: tuple[range, ...]) -> Tensor:
    """A tensor of the whole shape that has `values` at `box`, and is uninitialised elsewhere."""
    whole = values.new_empty(shape)
    whole[tuple(slice(each.start, each.stop) for each in box)] = values
    return whole


class BucketReceiver(WeightTransferEngine):
    init_info_cls, update_info_cls = Update, Bucket

    def init_transfer_engine(self, init_info: Update) -> None:
        """Map the buffer. It is done for each update, as the buffer is freed in between."""
        self.awaited, self.lora_scale = set(init_info.names), init_info.lora_scale
        self.later = self.awaited.intersection(init_info.of_drafter)
        self.awaited -= self.later
        self.policy = self.model  # vLLM changes `model` for the drafter's session
        self.has_base = any(".lora_" not in name for name in init_info.names)
        self.factors: dict[str, Tensor] = {}  # the LoRA matrices, on the host
        self.recorder = ReadRecorder() if init_info.is_dry else None
        if init_info.memory_file is not None:
            self.buffer = torch.frombuffer(mmap.mmap(init_info.memory_file, 0), dtype=torch.uint8)
        else:
            here = {"storage_device": self.device.index}  # the rank numbers its GPUs otherwise
            self.buffer = rebuild_cuda_tensor(**(init_info.cuda_ipc or {}) | here)

    def start_weight_update(self) -> None:
        self.unloaded: set[str] = set()
        if self.model is not self.policy:
            self.awaited, self.later = self.later, set()
        if self.has_base:
            self._start_reload()

    def _start_reload(self) -> None:
        self.reloading = contextlib.ExitStack()
        if self.model is not self.policy:
            self.reloading.enter_context(without_borrowed_modules(self.model, self.policy))
        self.reloading.enter_context(unwrapped(self.model))
        live = dict(self.model.named_parameters())  # where a tied head is not listed
        is_gpt_oss = self.model_config.hf_config.model_type == "gpt_oss"
        self.convert = GptOssTensors(live).converted if is_gpt_oss else iter
        _name_weight_loaders(self.model)
        with without_ngram_tables(self.model):
            initialize_layerwise_reload(self.model)
        self.layers = [(layer, get_layerwise_info(layer)) for layer in self.model.modules()]
        # Those that vLLM derives from others, as for latent attention, are gone for now.
        self.unloaded = live.keys() & dict(self.model.named_parameters())
        # With FP8 weights vLLM may keep scales for the KV cache, which is never quantised.
        self.unloaded -= {n for n, each in live.items() if isinstance(each, KVCacheScaleParameter)}
        if self.model_config.hf_config.model_type == "granitemoehybrid":
            # Its loader does not report experts that come one by one. `awaited` still counts them.
            self.unloaded -= {name for name in live if ".routed_experts." in name}
        if self.model_config.hf_config.model_type == "deepseek_v4":
            tensors = DeepseekV4Tensors(live)
            self.convert = tensors.converted
            self.unloaded -= tensors.sinks.keys()
            self.reloading.enter_context(tensors.deriving_afterwards(self.model))
        for layer in self.model.modules():
            if isinstance(layer, VocabParallelEmbedding):
                # Its padding never comes, so vLLM would hold its copy until the update ends.
                rows = layer.shard_indices.num_org_elements
                layer.weight.weight_loader_numel = rows * layer.embedding_dim
        if self.device.type == "cpu":
            from nemo_rl_moe.vllm_server import cpu_repairs

            cpu_repairs.forget_expert_kernels(self.model)

    def receive_weights(self, update_info: Bucket) -> None:
        """Load a bucket. vLLM's loaders take whole tensors, so each slice is put into a blank one.

        Those are loaded whenever they take as much memory as the buffer.
        """
        weights, blank_bytes = list[tuple[str, Tensor]](), 0
        for name, shape, dtype, box, start, stop in update_info.entries:
            tensor = self.buffer[start:stop].view(getattr(torch, dtype)).view([*map(len, box)])
            self.awaited.discard(name)
            if ".lora_" in name:
                self.factors[name] = (tensor * (self.lora_scale if ".lora_B." in name else 1)).cpu()
                continue
            if tensor.shape != shape:
                size = math.prod(shape) * tensor.element_size()
                if blank_bytes + size > len(self.buffer):
                    self._load(weights)
                    weights, blank_bytes = [], 0
                tensor, blank_bytes = _in_a_blank(tensor, shape, box), blank_bytes + size
            weights.append((name, tensor))
        self._load(weights)

    @torch.no_grad()
    def _load(self, weights: list[tuple[str, Tensor]]) -> None:
        if weights:
            with self.recorder.watching(weights) if self.recorder else contextlib.nullcontext():
                self.unloaded -= self.model.load_weights(self.convert(weights))
                self._write_unfinished_layers()

    def finish_weight_update(self) -> None:
        if missing := sorted(self.awaited) or sorted(self.unloaded):
            raise RuntimeError(
                f"the weight update missed {len(missing)} of the model's tensors: "
                f"{', '.join(missing[:3])}"
            )
        if self.has_base:
            self._finish_reload()
        if not self.later:
            del self.buffer

    def _finish_reload(self) -> None:
        finalize_layerwise_reload(self.model, self.model_config)
        if self.device.type == "cpu" and self.model_config.hf_config.tie_word_embeddings:
            from nemo_rl_moe.vllm_server import cpu_repairs

            cpu_repairs.repack_head(self.model)
        self.reloading.close()

    def shutdown(self) -> None:
        """Nothing is held between updates."""

    def _write_unfinished_layers(self) -> None:
        """Copy this rank's part of what a layer has got so far.

        vLLM would keep the tensors until the layer is complete. They are views of a buffer that the
        next bucket overwrites, and copies would hold all of a layer's experts on every rank.
        """
        for layer, info in self.layers:
            if info.loaded_weights:
                materialize_layer(layer, info)
                for name, call in info.loaded_weights:
                    call.arguments["param"] = parameter = getattr(layer, name)
                    parameter.weight_loader.__wrapped__(*call.args, **call.kwargs)
                info.loaded_weights.clear()
