"""The description of a model's architecture, and the `config.json` parsing that families share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from nemo_rl_moe.config.backend import BackendFields
from nemo_rl_moe.errors import InputError, UnsupportedModel
from nemo_rl_moe.models import int4
from nemo_rl_moe.models.layers import LayerSpec, Options
from nemo_rl_moe.models.mtp import Mtp
from nemo_rl_moe.models.naming import Naming
from nemo_rl_moe.models.rope import Rotary, rope_config
from nemo_rl_moe.models.sandwich import PerLayerInputs, borrows
from nemo_rl_moe.models.weights import Replicated, norm

_REQUIRED: Any = object()
MAX_LAYERS = 1024
MAX_EXPERTS = 8192
MAX_TOTAL_EXPERTS = 1 << 19
MAX_SIZE = 1 << 24
_REQUIRED_UNLESS_READ = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "use_sliding_window": False,
    "is_causal": True,
}

# The sizes of a `random:FAMILY` model. The vocabulary is the built-in digit tokenizer's.
TINY = {
    "vocab_size": 13,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
}


@dataclass(frozen=True)
class Model:
    """A model's architecture, as read from its `config.json`. It holds no weights."""

    family: str
    fields: Mapping[str, Any]  # the family's values for Megatron's TransformerConfig
    vocab_size: int
    tied_embeddings: bool
    max_positions: int
    rope: Mapping[str, Any]
    init_std: float
    embedding_scale: float = 1.0
    rounds_embedding_scale: bool = False  # to the type of the weights
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None  # a soft cap: the logits are cap * tanh(logits / cap)
    scalar_head: bool = False  # it ends in a linear layer of one output, and has no vocabulary head
    fp8_block: tuple[int, int] | None = None
    int4_group: int | None = None  # how many of a row's packed INT4 values share a scale
    naming: Naming = field(default_factory=Naming)
    options: Options = field(default_factory=Options)
    # Set if layers differ in their RoPE: each one by its name. `rope` is then that of the last.
    ropes: Mapping[str, Rotary] = field(default_factory=dict)
    mtp: Mtp | None = None  # its multi-token-prediction layers

    @cached_property
    def own_fields(self) -> BackendFields:
        """The model's `fields` as attributes, before the recipe. Omitted ones are None or 0."""
        return BackendFields.of({"moe_layer_freq": 1, **self.fields})

    @property
    def head_is_embedding(self) -> bool:
        """Whether the output layer shares the embedding's weight."""
        return self.tied_embeddings and not self.scalar_head

    @property
    def rotary_width(self) -> int:
        """The number of dimensions of a query or key head that RoPE rotates."""
        if self.ropes:
            return [*self.ropes.values()][-1].width
        fields = self.own_fields
        share = self.rope.get("partial_rotary_factor", 1)
        return fields.qk_pos_emb_head_dim or int(fields.kv_channels * share)

    @property
    def stream_count(self) -> int:
        """The number of residual streams, which lie side by side between the layers."""
        return self.options.streams.count if self.options.streams else 1

    def kv_head_counts(self, fields: BackendFields) -> list[int]:
        """Each number of KV heads that a layer of this model has."""
        by_layer = {mixer.kv_heads for mixer in self.options.attention_of_layer}
        return sorted(by_layer) or [fields.num_query_groups]

    def width_before(self, fields: BackendFields, index: int) -> int:
        """The width of a rank's input to layer `index`: the streams, and what is carried."""
        carried = self.options.carried(fields, index)
        return fields.hidden_size * self.stream_count + sum(carried.values())

    @property
    def per_layer_inputs(self) -> PerLayerInputs | None:
        return self.options.sandwich.inputs if self.options.sandwich else None

    def why_not_cut_to(self, depth: int) -> str | None:
        """Why its config.json could not describe its first `depth` layers alone, as a clause."""
        if not self.options.sandwich or not 0 < depth < self.own_fields.num_layers:
            return None
        mixers = self.options.attention_of_layer
        if self.per_layer_inputs or any(map(borrows, mixers)):
            return "its layers share per-layer embeddings, or keys and values"
        if mixers[depth - 1].window_within(MAX_SIZE + 1):
            return "its last layer must have full attention"
        return None

    def final_weights(self, hidden: int) -> list[Replicated]:
        """The weights between the last layer and the output layer: a merge of streams, and a norm.

        Their Megatron names are relative to the decoder, and their Hugging Face names are whole.
        """
        final_norm = [norm("final_layernorm", "model.norm", hidden)]
        if not (streams := self.options.streams):
            return final_norm
        return [*streams.final_weights(hidden), *(final_norm if streams.has_norms else ())]

    def layers(self, fields: BackendFields) -> list[LayerSpec]:
        """Return the layer specs for a run with these effective fields.

        The list stops at the model's own depth. One check rule refuses a recipe that asks for more
        layers, and the other rules must still be able to run on it.
        """
        depth = min(fields.num_layers, self.own_fields.num_layers)
        specs = [self.options.layer(fields, index) for index in range(depth)]
        shared = {spec: spec for spec in specs}  # equal layers share one cached weight list
        return [shared[spec] for spec in specs]

    def mtp_blocks(self, fields: BackendFields) -> list[LayerSpec]:
        """Return the specs of the transformer layers in one multi-token-prediction layer."""
        return self.mtp.blocks(self.options, fields) if self.mtp else []


class HfConfig:
    """A `config.json` that validates each value as it is read, and records the keys read."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = dict(values)
        self.read: dict[str, Any] = {}  # each key that was asked for, and the value that was used

    def get(self, name: str, default: Any = None) -> Any:
        value = self.values.get(name)
        self.read[name] = default if value is None else value
        return self.read[name]

    def assume(self, **values: Any) -> None:
        """Set defaults for keys that are absent or null."""
        self.values |= {name: each for name, each in values.items() if self.get(name) is None}

    def flag(self, name: str) -> bool:
        if (value := self.get(name, False)) not in (False, True):
            raise InputError(f"its {name} is {value!r}, and must be true or false")
        return bool(value)

    def size(
        self, name: str, default: Any = _REQUIRED, least: int = 1, most: int = MAX_SIZE
    ) -> int:
        value = self.get(name, default)
        if value is _REQUIRED:
            raise InputError(f"its config.json lacks {name}")
        if type(value) is not int or value < least:
            raise InputError(
                f"its {name} is {value!r}, and must be a whole number of at least {least}"
            )
        if value > most:
            raise InputError(f"its {name} is {value:,}, past the limit of {most:,}")
        return value

    def number(self, name: str, default: float) -> float:
        value = self.get(name, default)
        if type(value) not in (int, float) or value <= 0:
            raise InputError(f"its {name} is {value!r}, and must be a positive number")
        return float(value)

    @property
    def layers(self) -> int:
        return self.size("num_hidden_layers", most=MAX_LAYERS)

    def experts(self, name: str) -> int:
        count = self.size(name, most=MAX_EXPERTS)
        if count * self.layers > MAX_TOTAL_EXPERTS:
            raise InputError(
                f"its {self.layers} layers x {count} experts pass the limit of "
                f"{MAX_TOTAL_EXPERTS:,}"
            )
        return count

    def require(self, name: str, built: Any) -> None:
        """Refuse any value of a key except the supported one, `built`, which is its default."""
        null_is_off = built is True and name in self.values
        if (value := self.get(name, None if null_is_off else built)) != built:
            raise UnsupportedModel(f"its {name} is {value!r}, and only {built!r} is built")


Config = Mapping[str, Any]  # a config.json


def _unchanged(config: Config, fields: BackendFields) -> Config:
    return config


def _no_changes(config: Config, fields: BackendFields) -> Config:
    return {}


@dataclass(frozen=True)
class VllmLimits:
    """What vLLM cannot do with a family. Each text is a clause that says why."""

    no_tiny_model: str | None = None  # so a rehearsal runs the built-in engine
    none_on_cpu: str | None = None
    no_fp8_weights: str | None = None
    merges_adapters: bool = False  # its LoRA layers would be bypassed
    has_fp8_cache: bool = False  # on a GPU, whatever the recipe says


@dataclass(frozen=True)
class Family:
    """Everything that is particular to one `model_type`."""

    describe: Callable[[HfConfig], Model]
    tiny: Config = field(default_factory=dict)  # its own sizes for `random:FAMILY`, beside TINY
    # Transformers' values for keys that a file leaves out. A family that has a
    # `partial_rotary_factor` here honours that key.
    defaults: Config = field(default_factory=dict)
    aliases: Mapping[str, str] = field(default_factory=dict)  # maps other spellings to our keys
    respell: Callable[[Config], Config] = dict  # normalises a config.json for `describe`
    # Gives the config's RoPE keys from the file, the overrides, the defaults and the positions.
    read_rope: Callable[[Config, Config, Config, int], dict[str, Any]] = rope_config
    # The key under which a multimodal config, and so an override, holds the text model's keys.
    text_section: str | None = None
    # Its files may hold a vision tower or MTP layers that the text model's config does not state.
    has_untrained_parts: bool = False
    # What `check` says of a model for which `describe` gives no `mtp`.
    why_no_mtp: str = "the model has no multi-token-prediction layer"
    exported_type: str | None = None  # set if Transformers uses another `model_type`
    # For `export`: writes the fields used in training back into the family's own config keys.
    as_trained: Callable[[Config, BackendFields], Config] = _unchanged
    # Keys that vLLM needs in the config, but whose values Transformers hard-codes.
    for_vllm: Config = field(default_factory=dict)
    # Keys that vLLM ignores, with the values it hard-codes. `check` refuses other values with vLLM.
    vllm_assumes: Config = field(default_factory=dict)
    vllm_limits: VllmLimits = field(default_factory=VllmLimits)
    # For `rehearse`: what to change in the tiny sizes so that they keep a real model's structure.
    tiny_like: Callable[[Config, BackendFields], Config] = _no_changes


def decoder(
    hf: HfConfig, fields: Mapping[str, Any], options: Options | None = None, **more: Any
) -> Model:
    """Describe a pre-norm decoder with RMSNorm, RoPE and SwiGLU.

    `fields` adds the family's own values for TransformerConfig, and `more` goes to `Model`.
    """
    _refuse_unread_keys(hf)
    hidden, heads = hf.size("hidden_size"), hf.size("num_attention_heads")
    kv_heads = hf.size("num_key_value_heads", heads)
    if heads % kv_heads:
        raise InputError(
            f"its {heads} attention heads are not a multiple of its {kv_heads} key-value heads"
        )
    common = {
        "num_layers": hf.layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_query_groups": kv_heads,
        "kv_channels": hf.size("head_dim", hidden // heads),
        "ffn_hidden_size": hf.size("intermediate_size"),
        "normalization": "RMSNorm",
        "layernorm_epsilon": hf.number("rms_norm_eps", 1e-6),
        "gated_linear_unit": True,
        "add_bias_linear": False,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
    }
    ropes = [*more.get("ropes", {}).values()]
    model = Model(
        family=hf.get("model_type"),
        fields=common | dict(fields),
        vocab_size=hf.size("vocab_size"),
        tied_embeddings=bool(hf.get("tie_word_embeddings", False)),
        max_positions=max_positions(hf),
        rope=ropes[-1].parameters if ropes else hf.get("rope_parameters"),
        init_std=hf.number("initializer_range", 0.02),
        fp8_block=_fp8_block(hf, more.get("naming", Naming())),
        int4_group=int4.group_size(hf.get("quantization_config")),
        options=options or Options(),
        **more,
    )
    for width in [each.width for each in ropes] or [model.rotary_width]:
        if width % 2 or not width:
            raise InputError(
                f"its head_dim and partial_rotary_factor rotate {width} values of a "
                "head, which must be pairs"
            )
    return model


def _refuse_unread_keys(hf: HfConfig) -> None:
    """Refuse config keys that would change the outputs and that this family did not read."""
    for name, built in _REQUIRED_UNLESS_READ.items():
        if name not in hf.read:
            hf.require(name, built)
    for name in ("per_layer_config", "transformers_weights"):
        if hf.get(name):
            raise UnsupportedModel(f"its config.json has {name}, which is not read")
    kinds = None if "layer_types" in hf.read else hf.get("layer_types")
    if kinds and not (isinstance(kinds, list) and set(map(str, kinds)) == {"full_attention"}):
        raise UnsupportedModel("its layer_types are not all full_attention, and only that is built")


def max_positions(hf: HfConfig) -> int:
    return hf.size("max_position_embeddings", 2048, most=1 << 40)


def _fp8_block(hf: HfConfig, naming: Naming) -> tuple[int, int] | None:
    """Return the block size of FP8 weights, if any, and refuse unsupported quantisation."""
    quantisation = hf.get("quantization_config")
    if not quantisation:
        return None
    method = quantisation.get("quant_method") if isinstance(quantisation, dict) else quantisation
    if int4.group_size(quantisation) or (method == "mxfp4" and naming.experts == "interleaved"):
        return None
    if method != "fp8" or not quantisation.get("weight_block_size"):
        raise UnsupportedModel(
            f"it is quantised with {method}, and only block-wise fp8 and the packed INT4 of "
            f"{int4.METHOD} are read; use the plain weights"
        )
    block = quantisation["weight_block_size"]
    if not (
        isinstance(block, list)
        and len(block) == 2
        and all(type(size) is int and size > 0 for size in block)
    ):
        raise InputError(f"its weight_block_size is {block!r}, and must be two whole numbers")
    return block[0], block[1]
