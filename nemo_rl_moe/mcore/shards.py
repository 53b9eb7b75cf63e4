"""Which part of which Hugging Face tensor each of this rank's tensors holds."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from megatron.core import parallel_state
from torch import Tensor

from nemo_rl_moe.models.model import Model
from nemo_rl_moe.models.tensors import EMBEDDING, HEAD, lora_a_name

ALL = slice(None)
Rows = list[
    tuple[str, int, int]
]  # a Hugging Face module and a range of its rows, in the order that we stack them

_ATTENTION = {  # Megatron's name: Hugging Face's, and the side that TP splits
    "linear_proj": ("o_proj", "in"),
    "linear_q_proj": ("q_proj", "out"),
    "linear_q_down_proj": ("q_a_proj", None),
    "linear_q_up_proj": ("q_b_proj", "out"),
    "linear_kv_down_proj": ("kv_a_proj_with_mqa", None),
    "linear_kv_up_proj": ("kv_b_proj", "out"),
}
_NORMS = {
    "input_layernorm": "input_layernorm",
    "pre_mlp_layernorm": "post_attention_layernorm",
    "self_attention.q_layernorm": "self_attn.q_norm",
    "self_attention.k_layernorm": "self_attn.k_norm",
    "self_attention.q_latent_norm": "self_attn.q_a_layernorm",
    "self_attention.kv_latent_norm": "self_attn.kv_a_layernorm",
}


@dataclass(frozen=True)
class ShardSlice:
    name: str
    source: tuple[slice, ...]  # in the whole tensor
    local: tuple[int | slice, ...]  # in ours


@dataclass(frozen=True)
class ShardedParam:
    tensor: Tensor
    slices: Sequence[ShardSlice]
    split: bool = False  # over TP, or ETP for an expert's
    expert: bool = False
    sharded: bool = False  # no other data-parallel rank holds these rows


@dataclass(frozen=True)
class Projection:
    """A linear layer. `rows` has one entry for each expert in it, or just one."""

    name: str  # as `models.modules.projections` has it
    module: Any
    rows: list[Rows]
    columns: slice
    split: str | None
    expert: bool = False

    def sharded_params(self) -> Iterator[ShardedParam]:
        module, by_rows = self.module, self.split == "out"
        yield ShardedParam(
            module.weight, list(self._by_row("weight", self.columns)), bool(self.split), self.expert
        )
        if getattr(module, "bias", None) is not None:
            yield ShardedParam(module.bias, list(self._by_row("bias")), by_rows, self.expert)
        if adapter := getattr(module, "adapter", None):
            a = [
                ShardSlice(lora_a_name(rows[0][0]), (ALL, self.columns), self._at(i))
                for i, rows in enumerate(self.rows)
            ]
            yield ShardedParam(adapter.lora_A, a, self.split == "in", self.expert)
            yield ShardedParam(
                adapter.lora_B, list(self._by_row("lora_B.weight", ALL)), by_rows, self.expert
            )

    def _at(self, expert: int) -> tuple[int, ...]:
        return (expert,) if self.module.weight.dim() == 3 else ()

    def _by_row(self, suffix: str, *columns: slice) -> Iterator[ShardSlice]:
        for expert, rows in enumerate(self.rows):
            at = 0
            for name, start, stop in rows:
                local: tuple[int | slice, ...] = (*self._at(expert), slice(at, at + stop - start))
                yield ShardSlice(f"{name}.{suffix}", (slice(start, stop), *columns), local)
                at += stop - start


def sharded_params(gpt: Any, model: Model) -> Iterator[ShardedParam]:
    """Every parameter of this rank, and the routers' biases."""
    tables = [(gpt.embedding.word_embeddings.weight, EMBEDDING)] if gpt.pre_process else []
    if gpt.post_process:
        yield _whole(gpt.decoder.final_layernorm.weight, "model.norm.weight")
        if gpt.output_layer.weight is not None:
            tables.append((gpt.output_layer.weight, EMBEDDING if model.tied_embeddings else HEAD))
    for table, name in tables:
        start = min(parallel_state.get_tensor_model_parallel_rank() * len(table), model.vocab_size)
        stop = min(start + len(table), model.vocab_size)  # the rest is padding
        yield ShardedParam(
            table,
            [ShardSlice(name, (slice(start, stop), ALL), (slice(0, stop - start),))],
            split=True,
        )
    for layer in gpt.decoder.layers:
        prefix, modules = f"model.layers.{layer.layer_number - 1}", dict(layer.named_modules())
        yield from (
            _whole(modules[ours].weight, f"{prefix}.{hf}.weight")
            for ours, hf in _NORMS.items()
            if ours in modules
        )
        if router := modules.get("mlp.router"):
            yield _whole(router.weight, f"{prefix}.mlp.gate.weight")
            if router.expert_bias is not None:
                yield _whole(router.expert_bias, f"{prefix}.mlp.gate.e_score_correction_bias")
    for projection in projections(gpt):
        yield from projection.sharded_params()


def projections(gpt: Any) -> Iterator[Projection]:
    tp_rank = parallel_state.get_tensor_model_parallel_rank()
    for layer in gpt.decoder.layers:
        ours, hf, mlp = (
            f"decoder.layers.{layer.layer_number - 1}",
            f"model.layers.{layer.layer_number - 1}",
            layer.mlp,
        )
        for name, module in layer.self_attention.named_children():
            if name == "linear_qkv":
                rows = _qkv_rows(gpt.config, f"{hf}.self_attn", _part(len(module.weight), tp_rank))
                yield Projection(f"{ours}.self_attention.{name}", module, [rows], ALL, "out")
            elif name in _ATTENTION:
                hf_name, split = _ATTENTION[name]
                yield _plain(
                    f"{ours}.self_attention.{name}",
                    module,
                    [f"{hf}.self_attn.{hf_name}"],
                    split,
                    tp_rank,
                )
        if not layer.is_moe_layer:
            yield from _mlp(f"{ours}.mlp", mlp, [f"{hf}.mlp"], tp_rank)
            continue
        names = [f"{hf}.mlp.experts.{expert}" for expert in mlp.local_expert_indices]
        separate = getattr(mlp.experts, "local_experts", None)
        for module, held in (
            zip(separate, ([name] for name in names), strict=True)
            if separate
            else [(mlp.experts, names)]
        ):
            yield from _mlp(
                f"{ours}.mlp.experts",
                module,
                held,
                parallel_state.get_expert_tensor_parallel_rank(),
                True,
            )
        if mlp.shared_experts is not None:
            yield from _mlp(
                f"{ours}.mlp.shared_experts",
                mlp.shared_experts,
                [f"{hf}.mlp.shared_experts"],
                tp_rank,
            )


def _whole(tensor: Tensor, name: str) -> ShardedParam:
    return ShardedParam(tensor, [ShardSlice(name, (ALL,) * tensor.dim(), ())])


def _part(size: int, rank: int) -> slice:
    return slice(rank * size, (rank + 1) * size)


def _plain(
    name: str, module: Any, hf: list[str], split: str | None, rank: int, expert: bool = False
) -> Projection:
    width_out, width_in = module.weight.shape[-2:]
    rows = _part(width_out, rank if split == "out" else 0)
    columns = _part(width_in, rank) if split == "in" else ALL
    return Projection(
        name, module, [[(each, rows.start, rows.stop)] for each in hf], columns, split, expert
    )


def _mlp(
    name: str, mlp: Any, hf: list[str], rank: int, expert: bool = False
) -> Iterator[Projection]:
    part = _part(mlp.linear_fc2.weight.shape[-1], rank)
    rows = [
        [(f"{each}.{half}_proj", part.start, part.stop) for half in ("gate", "up")] for each in hf
    ]
    yield Projection(f"{name}.linear_fc1", mlp.linear_fc1, rows, ALL, "out", expert)
    yield _plain(
        f"{name}.linear_fc2",
        mlp.linear_fc2,
        [f"{each}.down_proj" for each in hf],
        "in",
        rank,
        expert,
    )


def _qkv_rows(config: Any, prefix: str, part: slice) -> Rows:
    """Megatron stacks each KV head after its query heads, and cuts the stack evenly, even inside a head."""
    width = config.kv_channels
    sizes = {
        "q": width * config.num_attention_heads // config.num_query_groups,
        "k": width,
        "v": width,
    }
    rows, at = [], 0
    for group in range(config.num_query_groups):
        for kind, size in sizes.items():
            start, stop = max(part.start - at, 0), min(part.stop - at, size)
            if start < stop:
                rows.append((f"{prefix}.{kind}_proj", group * size + start, group * size + stop))
            at += size
    return rows
