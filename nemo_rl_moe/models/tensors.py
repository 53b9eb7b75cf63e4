"""Every tensor of a model by its Hugging Face name, with one tensor for each expert's projection."""

from collections.abc import Iterator, Mapping

from nemo_rl_moe.config.backend import BackendFields
from nemo_rl_moe.models.model import Model
from nemo_rl_moe.models.modules import is_moe_layer

Shape = tuple[int, ...]
EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


def tensor_shapes(model: Model, fields: BackendFields) -> dict[str, Shape]:
    hidden = fields.hidden_size
    shapes: dict[str, Shape] = {
        EMBEDDING: (model.vocab_size, hidden),
        "model.norm.weight": (hidden,),
    }
    if not model.tied_embeddings:
        shapes[HEAD] = shapes[EMBEDDING]
    for layer in range(fields.num_layers):
        prefix = f"model.layers.{layer}"
        shapes |= {
            f"{prefix}.{norm}_layernorm.weight": (hidden,) for norm in ("input", "post_attention")
        }
        shapes |= {f"{prefix}.self_attn.{name}": shape for name, shape in _attention(fields)}
        shapes |= {
            f"{prefix}.mlp.{name}": shape
            for name, shape in _mlp(fields, is_moe_layer(fields, layer))
        }
    return shapes


def lora_a_name(module: str) -> str:
    """Modules that Megatron stacks (q, k and v; gate and up) share one A, which goes by the name of the first."""
    parent, _, name = module.rpartition(".")
    first = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj"}.get(name, name)
    return f"{parent}.{first}.lora_A.weight"


def shape_of(name: str, shapes: Mapping[str, Shape], lora_rank: int) -> Shape:
    """Of a tensor in `shapes`, or of an adapter's factor on one."""
    if name in shapes:
        return shapes[name]
    module, _, factor = name.partition(".lora_")
    width_out, width_in = shapes[f"{module}.weight"]
    return (lora_rank, width_in) if factor.startswith("A") else (width_out, lora_rank)


def _attention(fields: BackendFields) -> Iterator[tuple[str, Shape]]:
    hidden, heads, width = fields.hidden_size, fields.num_attention_heads, fields.kv_channels
    yield "o_proj.weight", (hidden, heads * width)
    if fields.multi_latent_attention:
        plain, rotary, latent = fields.qk_head_dim, fields.qk_pos_emb_head_dim, fields.kv_lora_rank
        if rank := fields.q_lora_rank:
            yield "q_a_proj.weight", (rank, hidden)
            yield "q_a_layernorm.weight", (rank,)
        yield f"q_{'b_' * bool(rank)}proj.weight", (heads * (plain + rotary), rank or hidden)
        yield "kv_a_proj_with_mqa.weight", (latent + rotary, hidden)
        yield "kv_a_layernorm.weight", (latent,)
        yield "kv_b_proj.weight", (heads * (plain + width), latent)
        return
    for name, count in (
        ("q", heads),
        ("k", fields.num_query_groups),
        ("v", fields.num_query_groups),
    ):
        yield f"{name}_proj.weight", (count * width, hidden)
        if fields.add_qkv_bias:
            yield f"{name}_proj.bias", (count * width,)
        if fields.qk_layernorm and name != "v":
            yield f"{name}_norm.weight", (width,)


def _mlp(fields: BackendFields, sparse: bool) -> Iterator[tuple[str, Shape]]:
    hidden, widths = fields.hidden_size, {"": fields.ffn_hidden_size}
    if sparse:
        experts = fields.num_moe_experts
        yield "gate.weight", (experts, hidden)
        if fields.moe_router_enable_expert_bias:
            yield "gate.e_score_correction_bias", (experts,)
        widths = {f"experts.{expert}.": fields.moe_ffn_hidden_size for expert in range(experts)}
        if shared := fields.moe_shared_expert_intermediate_size:
            widths["shared_experts."] = shared
    for prefix, width in widths.items():
        yield f"{prefix}gate_proj.weight", (width, hidden)
        yield f"{prefix}up_proj.weight", (width, hidden)
        yield f"{prefix}down_proj.weight", (hidden, width)
