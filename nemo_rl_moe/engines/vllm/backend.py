"""The vLLM engine on one rank, behind the `Backend` interface."""

import contextlib
import inspect
import io
import mmap
import os
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.multiprocessing.reductions import reduce_tensor

from nemo_rl_moe.engines.backend import Backend, OnFinished
from nemo_rl_moe.engines.top_tokens import TopTokens
from nemo_rl_moe.engines.vllm.install import (
    INSTEAD_OF_A_PIPELINE,
    how_to_install,
    vllm_python,
    why_no_pipeline,
    why_no_vllm,
)
from nemo_rl_moe.engines.vllm.process import (
    Timeouts,
    VllmProcess,
    engine_arguments,
    environment,
    write_model_files,
)
from nemo_rl_moe.engines.vllm.spec import VllmSpec
from nemo_rl_moe.models.naming import renamed
from nemo_rl_moe.spec.policy_spec import PolicySpec
from nemo_rl_moe.transfer.buckets import (
    Box,
    Bucket,
    TensorInfo,
    Transport,
    bytes_of,
    drafter_shapes,
    is_adapter,
    pack,
)
from nemo_rl_moe.types import (
    EngineFault,
    Episode,
    Finished,
    Rendezvous,
    Request,
    Sampling,
    TimeSlice,
)
from nemo_rl_moe.vllm_server.protocol import Completion, Sample

_EXPANDABLE = re.compile(r"expandable_segments\s*:\s*True")
_CUDA_HANDLE_BYTES = 64
_OF_AN_EXPERT = re.compile(r"\.experts\.\d+\.")


class _IntoVllm(Transport):
    """The transport that passes buckets to this rank's vLLM process in a shared buffer."""

    def __init__(self, device: torch.device, process: VllmProcess, spec: PolicySpec) -> None:
        super().__init__(device)
        self.process = process
        self.renames = spec.model.naming.for_vllm
        self.of_drafter = [renamed(name, self.renames) for name in drafter_shapes(spec)]
        peft = spec.settings["policy"]["megatron_cfg"]["peft"]
        self.lora_scale = peft["alpha"] / peft["dim"]
        self.reads: dict[str, Box] | None = None  # filled by a dry run

    def dry_run(self, buckets: Sequence[Bucket]) -> dict[str, Box]:
        """Load zeros, and return the slice that vLLM read of each tensor, by vLLM's name."""
        self.reads = {}
        self.begin(buckets)
        self.buffer.zero_()
        for bucket in buckets:
            self.deliver(bucket)
        self.end()
        return self.reads

    def share(self, size: int) -> dict[str, Any]:
        """Allocate `buffer`. Returns what the process needs to map it."""
        raise NotImplementedError

    def begin(self, buckets: Sequence[Bucket]) -> None:
        handle = self.share(max(map(bytes_of, buckets)))
        names = [renamed(entry.name, self.renames) for bucket in buckets for entry in bucket]
        update = {"names": names, "lora_scale": self.lora_scale, "is_dry": self.reads is not None}
        self.process.call("begin_update", update | handle | {"of_drafter": self.of_drafter})

    def deliver(self, bucket: Bucket) -> None:
        entries = [(renamed(entry.name, self.renames), *entry[1:]) for entry in bucket]
        self.process.call("load_bucket", entries)

    def end(self) -> None:
        report = None if self.reads is None else self.reads.update
        self.process.call("finish_update", on_progress=report)
        super().end()


class CudaIpc(_IntoVllm):
    def share(self, size: int) -> dict[str, Any]:
        with _without_expandable_segments():
            self.buffer = torch.empty(size, dtype=torch.uint8, device=self.device)
        rebuild, arguments = reduce_tensor(self.buffer)
        named = dict(inspect.signature(rebuild).bind(*arguments).arguments)
        return {"cuda_ipc": named | {"storage_handle": _bare(named["storage_handle"])}}

    def deliver(self, bucket: Bucket) -> None:
        # The other process knows nothing of our stream. NCCL's may go on with the next bucket.
        torch.cuda.current_stream(self.device).synchronize()
        super().deliver(bucket)

    def end(self) -> None:
        super().end()
        torch.cuda.ipc_collect()
        torch.cuda.empty_cache()  # or the KV cache may find no room to wake in


@contextlib.contextmanager
def _without_expandable_segments() -> Iterator[None]:
    """Allocate with `cudaMalloc` during the block.

    To map an expandable segment, vLLM's process would need `pidfd_getfd`, which containers deny.
    """
    settings = os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF", "")
    if not _EXPANDABLE.search(settings):
        yield
        return
    # The other settings are repeated, as torch resets those that a call leaves out.
    torch._C._accelerator_setAllocatorSettings(
        _EXPANDABLE.sub("expandable_segments:False", settings)
    )
    try:
        yield
    finally:
        torch._C._accelerator_setAllocatorSettings(settings)


def _bare(handle: bytes) -> bytes:
    """Extract CUDA's own IPC handle from torch's, so that any version of torch can open it.

    torch puts two bytes before it: its version of the format, and `c` for `cudaMalloc`. It refuses
    a newer version than its own, and vLLM's torch may be older than the trainer's.
    """
    is_cuda_malloc = len(handle) == 2 + _CUDA_HANDLE_BYTES and handle[1:2] == b"c"
    return handle[2:] if is_cuda_malloc else handle


class SharedMemory(_IntoVllm):
    def __init__(self, process: VllmProcess, spec: PolicySpec, memory_file: int) -> None:
        """Share buckets through `memory_file`, which the vLLM process has inherited."""
        super().__init__(torch.device("cpu"), process, spec)
        self.memory_file = memory_file

    def share(self, size: int) -> dict[str, Any]:
        os.ftruncate(self.memory_file, size)
        self.buffer = torch.frombuffer(mmap.mmap(self.memory_file, size), dtype=torch.uint8)
        return {"memory_file": self.memory_file}

    def end(self) -> None:
        super().end()
        os.ftruncate(self.memory_file, 0)


SLEEP_TAGS = ("weights", "kv_cache")
# On a GPU, FlashInfer may download and compile its kernels at the start. One process does, and the
# others sleep on its lock.
_STARTING = {"cpu": Timeouts(idle=600, busy=3600), "cuda": Timeouts(idle=3600, busy=3600)}


class VllmBackend(Backend):
    """Drives this rank's vLLM server process, which shares the worker's GPU."""

    is_started = False

    def start(self, rendezvous: Rendezvous) -> None:
        spec, rank_info, device = self.spec, self.worker.rank_info, self.device
        assert isinstance(spec.engine, VllmSpec)
        if reason := why_no_vllm(device.type):
            raise RuntimeError(
                f"On node {rank_info.address}, {reason}. {how_to_install(device.type)}"
            )
        if reason := why_no_pipeline(spec.engine.layout.pp):
            raise RuntimeError(f"On node {rank_info.address}, {reason}. {INSTEAD_OF_A_PIPELINE}")
        self.vllm, self.top = spec.engine, TopTokens.of(spec)
        self.is_leader = rank_info.rank % self.vllm.layout.engine_size == 0
        self.asleep: set[str] = set()  # of SLEEP_TAGS
        self.has_weights = False
        self.boxes: tuple[Box | None, ...] | None = None  # the result of `wanted`
        self.has_generated = False
        self.first_version: int | None = None  # the weight version of its first time slice
        # On the leader, the episodes under way by request and sample. Each is None until it ends.
        self.episodes: dict[int, dict[int, Episode | None]] = {}
        self.routes_from: dict[int, int] = {}  # of those requests

        self.memory_file = os.fdopen(os.memfd_create("weights"), "rb")
        with contextlib.ExitStack() as stack:
            files = [self.memory_file.fileno()]
            if (
                isinstance(rendezvous, tuple)
                and rank_info.rank % self.vllm.layout.replica_size == 0
            ):
                files.append(rendezvous[2])
                stack.callback(os.close, rendezvous[2])  # the process listens from now on
            python = vllm_python()
            self.env = environment(self.vllm, rank_info, python, device.type == "cpu")
            stall = self.vllm.stall_seconds
            busy = max(stall, spec.settings["cluster"]["rank_timeout_seconds"])
            self.process = VllmProcess(python, self.env, files, Timeouts(stall, busy))
        self.is_started = True
        self._build_engine(rendezvous if isinstance(rendezvous, tuple) else str(rendezvous))
        # So the check of the first update also shows that such a sleep loses nothing else.
        if self.vllm.is_updated_after_each_step(spec.settings):
            self.sleep(until_update=True)

    def _build_engine(self, rendezvous: str | tuple[str, int, int]) -> None:
        # vLLM's own record of the routes needs a GPU.
        record_routes = self.spec.replays_routes and self.device.type == "cpu"
        with tempfile.TemporaryDirectory() as folder:
            files = write_model_files(self.spec, self.env, Path(folder))
            arguments = engine_arguments(self.spec, self.vllm) | files
            timeouts = _STARTING[self.device.type]
            self.process.call("start", arguments, rendezvous, record_routes, timeouts=timeouts)
        self.process.watch_while_idle()

    def stop(self) -> None:
        if self.is_started:
            self.process.end(EngineFault.ENDED)

    def fault(self) -> EngineFault | None:
        return self.process.fault if self.is_started else None

    def sleep(self, until_update: bool = False) -> None:
        if self.is_started and "weights" not in self.asleep:
            # With unmerged adapters, the update may hold nothing else.
            keeps_weights = bool(self.vllm.unmerged) or not until_update
            self.process.call("sleep", keeps_weights)
            self.has_weights &= keeps_weights
            self.asleep = set(SLEEP_TAGS)

    def wake(self, *tags: str) -> None:
        for tag in tags:
            if tag in self.asleep:
                self.process.call("wake", tag)
                self.asleep.remove(tag)

    def wanted(self, tensors: Sequence[TensorInfo]) -> tuple[Box | None, ...]:
        """Find the slices by watching vLLM's own loader, so they hold for any model and layout."""
        if self.vllm.layout.replica_size == 1:
            return tuple(info.whole for info in tensors)
        if self.boxes is None:
            base = [info for info in tensors if not is_adapter(info.name)]
            self.wake("weights")
            reads = self._transport().dry_run(pack(base, self.spec.bucket_bytes))
            self.boxes = tuple(self._slice_of(info, reads) for info in tensors)
        return self.boxes

    def _slice_of(self, info: TensorInfo, reads: Mapping[str, Box]) -> Box | None:
        if is_adapter(info.name):
            return info.whole
        if box := reads.get(renamed(info.name, self.spec.model.naming.for_vllm)):
            return box
        # The loader must still see a tensor of which it reads nothing, as it may pad the parameter.
        return None if _OF_AN_EXPERT.search(info.name) else (range(0),) * len(info.shape)

    @contextlib.contextmanager
    def updating(self) -> Iterator[Transport]:
        """Wake the weights for the update. The KV cache sleeps on, to leave room for the bucket."""
        self.wake("weights")
        yield self._transport()
        self.has_weights = True
        self.wake("kv_cache")

    def _transport(self) -> _IntoVllm:
        if self.device.type == "cuda":
            return CudaIpc(self.device, self.process, self.spec)
        return SharedMemory(self.process, self.spec, self.memory_file.fileno())

    def step(
        self, new: dict[int, Request], time_slice: TimeSlice, on_finished: OnFinished = None
    ) -> dict[int, list[Episode]]:
        if not self.has_weights:
            raise RuntimeError("vLLM was asked to generate before it had the policy's weights")
        weight_version = time_slice.weight_version
        if time_slice.is_endless:
            self.episodes.clear()
        elif self.first_version is None:
            self.first_version = weight_version
        else:
            self.has_generated |= weight_version != self.first_version

        def keep(completions: list[Completion]) -> None:
            for completion in completions:
                number, sample = completion.id
                episode = _episode(completion, weight_version, self.routes_from[number], self.top)
                self.episodes[number][sample] = episode
                if on_finished:
                    on_finished(Finished.of(number, sample, episode))

        if self.is_leader:
            self.episodes |= {number: dict.fromkeys(each.samples) for number, each in new.items()}
            self.routes_from |= {number: each.routes_from for number, each in new.items()}
            self.routes_from = {number: self.routes_from[number] for number in self.episodes}
        samples = [
            each for number, request in new.items() for each in self._samples(number, request)
        ]
        self.wake(*SLEEP_TAGS)
        if time_slice.aborted:
            self._abort(time_slice.aborted)
        arguments = [samples, self._sampling(time_slice.sampling), self.is_leader, weight_version]
        method = "generate" if time_slice.is_endless else "advance"
        if not time_slice.is_endless:
            arguments += [time_slice.seconds, time_slice.staleness.recompute_kv_cache]
        self.process.call(method, *arguments, timeouts=self._timeouts(), on_progress=keep)
        if time_slice.is_endless:
            self.has_generated |= any(request.max_tokens is None for request in new.values())
        ended = [number for number, own in self.episodes.items() if all(own.values())]
        return {number: list(filter(None, self.episodes.pop(number).values())) for number in ended}

    @contextlib.contextmanager
    def recording_layers(self, rows: slice) -> Iterator[dict[int, Any]]:
        layers: dict[int, Any] = {}
        if not self.vllm.arguments["enforce_eager"]:  # a compiled model runs no hooks
            yield layers
            return
        self.process.call("record_layers")
        yield layers
        self.process.call("report_layers", rows, on_progress=layers.update)
        layers |= {index: np.load(io.BytesIO(file)) for index, file in layers.items()}

    def _abort(self, numbers: frozenset[int]) -> None:
        def keep(completions: list[Completion]) -> None:
            for (number, sample), tokens, *_ in completions if self.is_leader else ():
                self.episodes[number][sample] = Episode.given(np.array(tokens, np.int32), False)

        self.process.call("abort", sorted(numbers), on_progress=keep)

    def _timeouts(self) -> Timeouts | None:
        if self.device.type != "cuda":
            return None
        # A process spins while it waits for a stuck GPU, so being busy shows nothing. In the first
        # rollout, it or a peer may be compiling kernels.
        seconds = self.process.timeouts.idle if self.has_generated else self.process.timeouts.busy
        return Timeouts(seconds, seconds)

    def _samples(self, number: int, request: Request) -> list[Sample]:
        # The samples share one list, which is pickled once.
        prompt = request.prompt.tolist() + request.history.tolist()
        room = self.spec.room_for(len(prompt), request.max_tokens)
        room = min(room, self.vllm.max_model_len - len(prompt))
        stated = self.spec.settings["policy"]["generation"]["stop_strings"] or ()
        stop_strings = (*stated, *request.stop_strings)
        return [
            Sample((number, index), prompt, _seed(*request.stream, index), room, stop_strings)
            for index in request.samples
        ]

    def _sampling(self, sampling: Sampling) -> dict[str, Any]:
        """The arguments of vLLM's `SamplingParams` that all samples share."""
        return {
            "temperature": sampling.temperature,
            "top_k": sampling.top_k or 0,
            "top_p": sampling.top_p,
            "logprobs": self.top.count,  # beside the sampled token's
            "stop_token_ids": sorted(
                t for t in self.spec.stop_tokens if t < self.spec.model.vocab_size
            ),
            "skip_special_tokens": False,
            "spaces_between_special_tokens": False,
        }


def _seed(*stream: int) -> int:
    """Derive a seed of 63 bits, as vLLM keeps seeds as signed integers."""
    return int(np.random.SeedSequence(stream).generate_state(1, np.uint64)[0]) >> 1


def _episode(
    completion: Completion, weight_version: int, routes_from: int, top: TopTokens
) -> Episode:
    logprobs = np.array(completion.logprobs, np.float32)
    if not np.isfinite(logprobs).all():
        raise FloatingPointError(
            "the policy's logits are not finite: its weights are damaged, or it has diverged"
        )
    routes = None
    if completion.routes is not None:
        routes = np.load(io.BytesIO(completion.routes))[routes_from:].copy()
        if routes.dtype != np.uint8:
            routes = routes.astype(np.int32)  # torch cannot index with uint16
    tokens = np.array(completion.tokens, np.int32)
    return Episode.sampled(
        tokens,
        logprobs,
        not completion.stopped,
        routes,
        weight_version,
        completion.earlier_versions,
        top.columns(np.frombuffer(completion.top, np.float32).reshape(len(tokens), 2, top.count)),
    )


BACKEND = VllmBackend
