"""One rank's part of the model, and the one forward pass that training and generation share."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor

from nemo_rl_moe.cpu.heap import reuse_heap
from nemo_rl_moe.mcore import shards
from nemo_rl_moe.mcore.attention import AttentionBackend, AttentionMetadata
from nemo_rl_moe.mcore.build import build_gpt
from nemo_rl_moe.mcore.choice_relay import ChoiceRelay
from nemo_rl_moe.mcore.config import transformer_config
from nemo_rl_moe.mcore.cpu_modules import FastGeneration
from nemo_rl_moe.mcore.indexer import Indexer
from nemo_rl_moe.mcore.lora import Adapter
from nemo_rl_moe.mcore.modules import modules_for, rebuild_output_layer
from nemo_rl_moe.mcore.moe import install_dispatchers, set_dispatcher, shard_experts
from nemo_rl_moe.mcore.mtp import MtpLayers
from nemo_rl_moe.mcore.parameters import ScalarHead
from nemo_rl_moe.mcore.rope import Rope
from nemo_rl_moe.mcore.router import Router, Routing, RoutingSlot, unchanged
from nemo_rl_moe.mcore.weights import load_weights
from nemo_rl_moe.models.modules import adapted_projections
from nemo_rl_moe.moe.dispatchers import FixedShapeDispatcher
from nemo_rl_moe.moe.sharding import ShardedExperts
from nemo_rl_moe.spec.policy_spec import PolicySpec


class _ScaledInPlace(torch.autograd.Function):
    """Scales logits and masks the columns from `real` on, with no copy of them or their gradient.

    The output layer does not save its result, and every reader of logits makes a new gradient.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, scale: float, real: int) -> Tensor:
        ctx.scale, logits = scale, logits.detach()
        if scale != 1:
            logits.mul_(scale)
        if real < logits.shape[1]:
            logits[:, real:] = torch.finfo(logits.dtype).min
        return logits

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient if ctx.scale == 1 else gradient.mul_(ctx.scale), None, None


class _SoftCapped(torch.autograd.Function):
    """Returns cap * tanh(logits / cap) in float32. It saves only its input, in that one's type."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, cap: float) -> Tensor:
        ctx.save_for_backward(logits)
        ctx.cap = cap
        return logits.to(torch.float32, copy=True).div_(cap).tanh_().mul_(cap)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (logits,) = ctx.saved_tensors
        # In blocks of rows, so that the temporaries are a small part of the logits.
        for rows, own in zip(logits.chunk(16), gradient.chunk(16), strict=True):
            own.mul_(1 - (rows.float() / ctx.cap).tanh_().square_())
        return gradient, None


class PolicyModel:
    """One rank's part of the model: Megatron's GPTModel with its weights, routers and adapters."""

    def __init__(self, spec: PolicySpec, device: torch.device) -> None:
        self.spec, self.device = spec, device
        self.config = config = transformer_config(spec, device)
        self.gpt = build_gpt(
            config, spec.model, spec.settings["policy"]["max_total_sequence_length"]
        ).to(device)
        if self.gpt.post_process and spec.model.scalar_head:
            self.gpt.output_layer = ScalarHead(config)
        elif self.gpt.post_process:
            in_float32 = config.bf16 and spec.settings["policy"]["megatron_cfg"]["fp32_lm_head"]
            rebuild_output_layer(self.gpt, in_float32)
        self.tp_rank = parallel_state.get_tensor_model_parallel_rank()
        self.layers = [layer.layer_number - 1 for layer in self.gpt.decoder.layers]
        self.rope = Rope(spec.model.rope, spec.model.rotary_width, device)
        self.ropes = {name: Rope(*rotary, device) for name, rotary in spec.model.ropes.items()}
        # A hook on the logits that decide sampling and top-k and top-p filtering. `rehearse`
        # substitutes its reference run's logits.
        self.logits_for_choice: Callable[[Tensor], Tensor] = unchanged
        self.slot = RoutingSlot()
        self.routers = [module for module in self.gpt.modules() if isinstance(module, Router)]
        for router in self.routers:
            router.slot = self.slot
            router.requires_grad_(not spec.settings["policy"]["megatron_cfg"]["freeze_moe_router"])
        self.indexers = [each for each in self.gpt.decoder.modules() if isinstance(each, Indexer)]
        for indexer in self.indexers:
            indexer.slot = self.slot
        self.relay = ChoiceRelay(self.gpt)
        self.mtp: MtpLayers | None = None  # its routers are not among `routers`
        if self.gpt.post_process and spec.held_mtp_layers:
            self.mtp = self.gpt.mtp_layers = MtpLayers(self.gpt, spec).to(device)
        self.adapters = self._add_adapters()
        self.sharded_params = list(shards.sharded_params(self.gpt, spec.model))
        self.sharded_params += self.mtp.sharded_params() if self.mtp else ()
        mtp_blocks = self.mtp.blocks if self.mtp else []
        every_layer = *self.gpt.decoder.layers, *mtp_blocks
        self.moe_layers = [layer.mlp for layer in every_layer if layer.is_moe_layer]
        dispatcher = "alltoall_2d" if config.moe_alltoall_2d else config.moe_token_dispatcher_type
        install_dispatchers(self.moe_layers, config, dispatcher, spec.layout)
        self._fixed_shapes = {
            layer: FixedShapeDispatcher(layer)
            for layer in self.moe_layers
            if spec.can_dispatch_in_fixed_shapes
        }
        self.sharded: list[ShardedExperts] = []
        if config.moe_shard_expert_weights:
            in_float32 = spec.fields.ddp.grad_reduce_in_fp32
            self.sharded, self.sharded_params = shard_experts(
                self.gpt, mtp_blocks, self.sharded_params, spec.layout, in_float32
            )
        if device.type == "cpu":
            reuse_heap(self.gpt)
        self._mark_parameters()
        load_weights(self.sharded_params, spec)
        if self.gpt.pre_process:
            self.gpt.embedding.register_forward_hook(self._after_embedding, with_kwargs=True)
        if self.gpt.post_process and config.sequence_parallel:
            # `all_tokens` gathers instead, so that rows can be chosen before the output layer.
            self.gpt.output_layer.sequence_parallel = False
            self.gpt.output_layer.allreduce_dgrad = True

    @property
    def all_routers(self) -> list[Router]:
        """The `routers`, and those of multi-token prediction."""
        return [module for module in self.gpt.modules() if isinstance(module, Router)]

    @property
    def all_indexers(self) -> list[Indexer]:
        return [module for module in self.gpt.modules() if isinstance(module, Indexer)]

    @property
    def checkpointed_params(self) -> list[shards.ShardedParam]:
        """The parameters that a checkpoint saves: all, or with LoRA all but the frozen ones."""
        frozen = {id(p) for p in self.gpt.parameters() if self.adapters and not p.requires_grad}
        if not self.spec.fields.mtp.num_layers:  # a layer that only drafts stays the base's
            frozen |= {id(param.tensor) for param in self.sharded_params if param.mtp}
        return [param for param in self.sharded_params if id(param.tensor) not in frozen]

    def _add_adapters(self) -> list[Adapter]:
        peft = self.spec.settings["policy"]["megatron_cfg"]["peft"]
        if not peft["enabled"]:
            return []
        self.gpt.requires_grad_(False)
        if self.gpt.post_process and self.spec.model.scalar_head:
            self.gpt.output_layer.requires_grad_(True)
        adapted = adapted_projections(self.spec.model.layers(self.spec.fields), peft)
        return [
            Adapter(
                projection.module,
                projection.split,
                projection.expert,
                peft["dim"],
                peft["alpha"],
                self.config,
            )
            for projection in shards.projections(self.gpt)
            if projection.name in adapted
        ]

    def _mark_parameters(self) -> None:
        """Tell DDP which group reduces each gradient, and the optimizer what counts in the norm."""
        known = {id(param.tensor) for param in self.sharded_params}
        names = [name for name, tensor in self.gpt.named_parameters() if id(tensor) not in known]
        if names:
            raise RuntimeError(
                f"Megatron built parameters that have no Hugging Face name: {', '.join(names)}"
            )
        for param in self.sharded_params:
            marks = vars(param.tensor)
            marks["tensor_model_parallel"] = param.split or param.expert
            if param.expert:
                # megatron-core 0.16 marks experts only when EP > 1, and so trains wrongly at
                # TP > ETP with EP = 1.
                marks["allreduce"] = False
                marks["shared"] = (
                    not param.split and parallel_state.get_expert_tensor_parallel_rank() > 0
                )

    def _after_embedding(self, _module: Any, _args: Any, kwargs: Any, hidden: Tensor) -> Tensor:
        """Scale the embeddings, copy them to each stream, and prepare them for recomputation."""
        scale = self.spec.model.embedding_scale
        if self.spec.model.rounds_embedding_scale:
            scale = torch.tensor(scale, dtype=hidden.dtype, device="cpu").item()
        hidden = hidden * scale
        if self.spec.model.per_layer_inputs:
            hidden = self.gpt.per_layer_embedding(kwargs["input_ids"], hidden)
        if self.spec.model.options.streams:
            hidden = hidden.repeat(1, 1, self.spec.model.stream_count)
        if torch.is_grad_enabled() and self.config.recompute_granularity:
            # Megatron's recomputation passes no gradient to a layer whose input needs none, as
            # with frozen embeddings.
            hidden.requires_grad_()
        return hidden

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        attention_backend: AttentionBackend,
        routing: Routing,
    ) -> Tensor:
        """Run this pipeline stage on a flat list of tokens, and return [token, 1, hidden].

        Under sequence parallelism it holds only this TP rank's tokens. Before the last stage it
        holds every residual stream, and any choice of keys that the next stage reuses.
        """
        metadata = self.metadata(tokens, positions, attention_backend)
        routing = dataclasses.replace(routing, tokens=metadata.tokens)
        if torch.is_grad_enabled() and self._recomputes_routing:
            routing = dataclasses.replace(routing, kept={})
        self.slot.current = routing
        metadata.choices = self.relay.receive()
        hidden = self.gpt(tokens[None], None, None, packed_seq_params=metadata)
        hidden = self.relay.attached(hidden, metadata.choices, self.tp_rank)
        if hidden.requires_grad and self.config.recompute_granularity:
            # Other microbatches may run before this one's backward pass, whose recomputation must
            # route as now.
            again = dataclasses.replace(routing, tally=None)
            hidden.register_hook(lambda _: setattr(self.slot, "current", again))
        return hidden

    def metadata(
        self, tokens: Tensor, positions: Tensor, attention_backend: AttentionBackend
    ) -> AttentionMetadata:
        dtype = self.config.params_dtype
        rotations = {name: rope.at(positions, dtype) for name, rope in self.ropes.items()}
        return AttentionMetadata(
            rotation=[*rotations.values()][-1] if rotations else self.rope.at(positions, dtype),
            ropes=self.ropes,
            rotations=rotations,
            attention_backend=attention_backend,
            tokens=self.own_tokens(tokens),
        )

    @property
    def _recomputes_routing(self) -> bool:
        granularity, modules = self.config.recompute_granularity, self.config.recompute_modules
        return granularity == "full" or (granularity == "selective" and "moe" in modules)

    def own_tokens(self, per_token: Tensor) -> Tensor:
        """Return the part of a per-token tensor that this TP rank's routers see."""
        part = self.tp_rank if self.config.sequence_parallel else 0
        return per_token.chunk(self.spec.token_multiple)[part]

    def all_tokens(self, hidden: Tensor) -> Tensor:
        """Gather the last stage's output as [token, hidden], the same on every TP rank."""
        if self.config.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(
                hidden, tensor_parallel_output_grad=False
            )
        return hidden.squeeze(1)

    def logits(self, hidden: Tensor, temperature: float) -> Tensor:
        """Return this TP rank's slice of the logits in float32, with vocabulary padding masked."""
        logits, cap = self.unscaled_logits(hidden), self.spec.model.logit_cap
        logits = _SoftCapped.apply(logits, cap) if cap else logits.float()
        return _ScaledInPlace.apply(logits, self.logit_scale(temperature), self.real_logits(logits))

    def unscaled_logits(self, hidden: Tensor, detach_head: bool = False) -> Tensor:
        """Return the output layer's result, before any soft cap, `logit_scale` or masking."""
        weight = (
            self.gpt.shared_embedding_or_output_weight()
            if self.spec.model.tied_embeddings
            else None
        )
        if detach_head:
            weight = (self.gpt.output_layer.weight if weight is None else weight).detach()
        return self.gpt.output_layer(hidden.unsqueeze(1), weight=weight)[0].squeeze(1)

    def logit_scale(self, temperature: float) -> float:
        return self.spec.model.logit_scale / (temperature or 1.0)

    def real_logits(self, logits: Tensor) -> int:
        """The number of this TP rank's columns that are tokens, and not padding."""
        width = logits.shape[1]
        return min(max(self.spec.model.vocab_size - self.tp_rank * width, 0), width)

    def kernels(self) -> str:
        """Describe the kernels that this rank uses, for messages."""
        return modules_for(self.config).kernels()

    @contextlib.contextmanager
    def generating(self) -> Iterator[None]:
        """Use the forward-only fast paths in the block, and keep some sharded experts gathered."""
        modules = [module for module in self.gpt.modules() if isinstance(module, FastGeneration)]
        try:
            for module in modules:
                module.set_generating(True)
            counts, stage = (
                self.spec.gathered_layers,
                parallel_state.get_pipeline_model_parallel_rank(),
            )
            for experts in self.sharded[: counts[stage] if counts else 0]:
                experts.hold()
            yield
        finally:
            for experts in self.sharded:
                experts.held.clear()
            for module in modules:
                module.set_generating(False)

    @contextlib.contextmanager
    def in_fixed_shapes(self) -> Iterator[None]:
        """Use the sync-free `FixedShapeDispatcher` during the block, where the run supports it.

        Passes must have no backward, and the same number of tokens on all ranks.
        """
        stated = {layer: layer.token_dispatcher for layer in self._fixed_shapes}
        try:
            for layer, dispatcher in self._fixed_shapes.items():
                set_dispatcher(layer, dispatcher)
            yield
        finally:
            for layer, dispatcher in stated.items():
                set_dispatcher(layer, dispatcher)

    @contextlib.contextmanager
    def after_each_layer(self, function: Callable[[int, Tensor], Tensor | None]) -> Iterator[None]:
        """Call `function` with each layer's index and output in the block. It may replace that."""

        def hook(layer: Any, _inputs: Any, output: tuple[Tensor, Any]) -> Any:
            width = self.config.hidden_size * self.spec.model.stream_count
            streams, carried = output[0].tensor_split([width], dim=2)
            changed = function(layer.layer_number - 1, streams)
            return None if changed is None else (torch.cat([changed, carried], dim=2), output[1])

        with contextlib.ExitStack() as stack:
            for layer in self.gpt.decoder.layers:
                stack.enter_context(layer.register_forward_hook(hook))
            yield

    @contextlib.contextmanager
    def without_adapters(self) -> Iterator[None]:
        for adapter in self.adapters:
            adapter.enabled = False
        try:
            yield
        finally:
            for adapter in self.adapters:
                del adapter.enabled
