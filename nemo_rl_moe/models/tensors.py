"""The Hugging Face name and shape of every tensor of a model, with experts unstacked."""

from collections.abc import Iterator, Mapping

from nemo_rl_moe.config.backend import BackendFields
from nemo_rl_moe.models.layers import LayerSpec
from nemo_rl_moe.models.mixers import DELTA_INPUTS, FUSED_DELTA_INPUTS, QKV
from nemo_rl_moe.models.mlps import GATE_UP
from nemo_rl_moe.models.model import Model
from nemo_rl_moe.models.sandwich import PER_LAYER_TABLE
from nemo_rl_moe.models.weights import Linear, Table
from nemo_rl_moe.models.weights import Shape as Shape

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
SCORE = "score.weight"  # a scalar head, as Transformers' sequence classifiers name it
_STACKS = QKV, GATE_UP, DELTA_INPUTS, FUSED_DELTA_INPUTS
_FIRST_OF_STACK = {name: stack[0] for stack in _STACKS for name in stack}


def layer_prefix(index: int) -> str:
    """Return the prefix that makes a `LayerSpec`'s Hugging Face names absolute."""
    return f"model.layers.{index}."


def tensor_shapes(model: Model, fields: BackendFields) -> dict[str, Shape]:
    hidden = fields.hidden_size
    shapes: dict[str, Shape] = {EMBEDDING: (model.vocab_size, hidden)}
    shapes |= {weight.hf_name: weight.shape for weight in model.final_weights(hidden)}
    if inputs := model.per_layer_inputs:
        shapes[PER_LAYER_TABLE] = inputs.table_shape
        shapes |= {weight.hf_name: weight.shape for weight in inputs.replicated(hidden)}
    if model.scalar_head:
        shapes[SCORE] = (1, hidden)
    elif not model.tied_embeddings:
        shapes[HEAD] = shapes[EMBEDDING]
    for index, layer in enumerate(model.layers(fields)):
        prefix = layer_prefix(index)
        shapes |= {prefix + name: shape for name, shape in _layer_shapes(layer)}
    return shapes


def hash_constants(model: Model, fields: BackendFields) -> dict[str, list[int]]:
    """The int64 tensors of the n-gram hashes. They follow from the config, and files hold them."""
    return {
        layer_prefix(index) + name: values
        for index, layer in enumerate(model.layers(fields))
        for name, values in (layer.ngrams.constants.items() if layer.ngrams else ())
    }


def table_shards(model: Model) -> dict[str, tuple[str, Shape, int]]:
    """Map each shard of a table to the whole table's name and shape, and its first row there."""
    return {
        layer_prefix(index) + name: (layer_prefix(index) + table.hf_name, table.shape, start)
        for index, layer in enumerate(model.layers(model.own_fields))
        for table in layer.tables
        for name, start, _ in table.shards()
    }


def mtp_shapes(model: Model, fields: BackendFields, layers: int) -> dict[str, Shape]:
    """The tensors of the first so many multi-token-prediction layers, beside `tensor_shapes`."""
    shapes: dict[str, Shape] = {}
    for layer in range(layers):
        assert model.mtp is not None
        own = model.mtp.weights(layer, fields.hidden_size)
        shapes |= {weight.hf_name: weight.shape for weight in own}
        for prefix, block in zip(model.mtp.prefixes(layer), model.mtp_blocks(fields), strict=True):
            shapes |= {prefix + name: shape for name, shape in _layer_shapes(block)}
    return shapes


def lora_a_name(module: str, shapes: Mapping[str, Shape]) -> str:
    """Return the name of a module's LoRA A matrix.

    Modules that Megatron stacks (q, k and v; gate and up) share one, named after the first.
    """
    parent, _, name = module.rpartition(".")
    first = f"{parent}.{_FIRST_OF_STACK.get(name, name)}"
    return f"{first if f'{first}.weight' in shapes else module}.lora_A.weight"


def shape_of(name: str, shapes: Mapping[str, Shape], lora_rank: int) -> Shape:
    """Return the shape of a tensor in `shapes`, or of a LoRA matrix that adapts one."""
    if name in shapes:
        return shapes[name]
    module, _, factor = name.partition(".lora_")
    width_out, width_in = shapes[f"{module}.weight"]
    return (lora_rank, width_in) if factor.startswith("A") else (width_out, lora_rank)


def _layer_shapes(layer: LayerSpec) -> Iterator[tuple[str, Shape]]:
    for weight in layer.weights:
        if isinstance(weight, Linear | Table):
            yield from weight.hf_shapes()
        else:
            yield weight.hf_name, weight.shape
