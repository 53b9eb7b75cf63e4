"""Tiny models saved by Transformers, with weights so large that attention and routing matter."""

import copy
import json

import torch
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
)

from nemo_rl_moe.chat.tokenizer import digit_tokenizer

_COMMON = {
    "vocab_size": 37,
    "hidden_size": 48,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "bos_token_id": None,
    "eos_token_id": 11,
    "pad_token_id": None,
}
_QWEN3_MOE = {
    "model_type": "qwen3_moe",
    "head_dim": 16,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 20,
}
_DEEPSEEK = {
    "model_type": "deepseek_v3",
    "num_hidden_layers": 3,
    "num_key_value_heads": 4,
    "q_lora_rank": 24,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 10,
    "first_k_dense_replace": 1,
    "n_routed_experts": 16,
    "n_shared_experts": 2,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 24,
}
_GRANITE = {
    "model_type": "granitemoe",
    "num_local_experts": 8,
    "num_experts_per_tok": 3,
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.0,
    "tie_word_embeddings": True,
}
_GRANITE_4 = _GRANITE | {"model_type": "granitemoehybrid", "shared_intermediate_size": 28}
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 100.0,
    "factor": 16.0,
    "original_max_position_embeddings": 64,
}

_PARTIAL_YARN = _YARN | {"partial_rotary_factor": 0.5}
_SHARED_EXPERT = {
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 20,
    "shared_expert_intermediate_size": 28,
}
_DELTA_NET = {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 7,
}
_NEMOTRON = {
    "model_type": "nemotron_h",
    "head_dim": 16,
    "n_groups": 2,
    "mamba_num_heads": 6,
    "mamba_head_dim": 7,
    "ssm_state_size": 10,
    "chunk_size": 16,
    "n_routed_experts": 8,
    "moe_intermediate_size": 20,
    "moe_shared_expert_intermediate_size": 28,
    "routed_scaling_factor": 2.5,
}
_QWEN4 = {
    **_DELTA_NET,
    **_SHARED_EXPERT,
    "hc_lowrank": 6,
    "indexer_n_heads": 24,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 18,
    "indexer_budget": 12,
    "ple_embed_dim": 30,
    "ngram_vocab_size_base": 50,
    "split_ngram_parts": 5,
}
_GEMMA = {
    "model_type": "gemma4_text",
    "head_dim": 8,
    "global_head_dim": 16,
    "sliding_window": 6,
    "final_logit_softcapping": 2.0,
    "vocab_size_per_layer_input": 37,
}

# The tests' prompts end inside both kinds of block. Fewer indexer heads would leave exact ties.
_DEEPSEEK_V4 = {
    "model_type": "deepseek_v4",
    "hidden_size": 64,
    "intermediate_size": 32,  # of an expert
    "num_hidden_layers": 4,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "qk_rope_head_dim": 4,
    "q_lora_rank": 24,
    "o_groups": 2,
    "o_lora_rank": 8,
    "sliding_window": 5,
    "compress_ratios": [0, 4, 128, 4],
    "compress_rate_hca": 7,
    "compress_rope_theta": 100.0,
    "rope_theta": 50.0,
    "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 64},
    "index_n_heads": 24,
    "index_head_dim": 8,
    "index_topk": 3,
    "hc_mult": 3,
    "hc_sinkhorn_iters": 2,  # too few to converge, so that the order of its steps shows
    "num_hash_layers": 1,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "swiglu_limit": 1.5,
}

IMAGE_TOKENS = {"vision_start_token_id": 33, "image_token_id": 34, "vision_end_token_id": 35}

# Between them, they switch on every option that a family has.
CONFIGS = {
    "qwen3_moe": _QWEN3_MOE | {"norm_topk_prob": True},
    "qwen3_moe_dense_layer_raw_probs": _QWEN3_MOE
    | {"norm_topk_prob": False, "mlp_only_layers": [1]}
    | {"attention_bias": True, "use_sliding_window": True, "sliding_window": 70},
    "granitemoe": _GRANITE,
    "deepseek_v3": _DEEPSEEK | {"rope_parameters": _YARN | {"mscale": 0.7, "mscale_all_dim": 1.0}},
    "moonlight": _DEEPSEEK
    | {"q_lora_rank": None, "n_group": 1, "topk_group": 1, "rms_norm_eps": 1e-2},
    "qwen2": {"model_type": "qwen2", "tie_word_embeddings": True, "rope_parameters": _YARN},
    "qwen3": {
        "model_type": "qwen3",
        "head_dim": 16,
        "use_sliding_window": True,
        "sliding_window": 9,
        "max_window_layers": 1,
        "rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 50.0},
    },
    "llama": {
        "model_type": "llama",
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 100.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
    },
    "llama_with_biases": {"model_type": "llama", "attention_bias": True, "mlp_bias": True},
    "mixtral": {"model_type": "mixtral", "head_dim": 12, "sliding_window": 6},
    "olmoe": {
        "model_type": "olmoe",
        "num_experts": 8,
        "num_experts_per_tok": 3,
        "attention_bias": True,
        "clip_qkv": 1.2,
    },
    "qwen2_moe": {"model_type": "qwen2_moe", "use_sliding_window": True, "sliding_window": 5}
    | _SHARED_EXPERT,
    "glm4_moe": {
        "model_type": "glm4_moe",
        "head_dim": 16,
        "attention_bias": True,
        "use_qk_norm": True,
        "n_routed_experts": 16,
        "n_group": 4,
        "topk_group": 2,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 24,
        "routed_scaling_factor": 1.5,
    },
    "gpt_oss": {
        "model_type": "gpt_oss",
        "hidden_size": 64,
        "intermediate_size": 32,
        "head_dim": 12,
        "num_local_experts": 8,
        "sliding_window": 6,
        "swiglu_limit": 1.5,
        "swiglu_alpha": 1.4,
    },
    "minimax_m2": {
        "model_type": "minimax_m2",
        "head_dim": 16,
        "num_local_experts": 8,
        "num_experts_per_tok": 3,
        "rope_parameters": _PARTIAL_YARN,
    },
    "qwen3_next": {"model_type": "qwen3_next", "mlp_only_layers": [1], "attention_bias": True}
    | _DELTA_NET
    | _SHARED_EXPERT,
    "qwen3_5": {"model_type": "qwen3_5_text", "tie_word_embeddings": True} | _DELTA_NET,
    "qwen3_5_moe": {"model_type": "qwen3_5_moe_text"} | _DELTA_NET | _SHARED_EXPERT,
    "nemotron_h": _NEMOTRON | {"hybrid_override_pattern": "ME*-", "num_hidden_layers": 4},
    "nemotron_super": _NEMOTRON
    | {"hybrid_override_pattern": "*ME", "num_hidden_layers": 3, "moe_latent_size": 24}
    | {"use_conv_bias": False},
    "glm4_moe_lite": _DEEPSEEK
    | {"model_type": "glm4_moe_lite", "n_group": 1, "topk_group": 1, "v_head_dim": 20}
    | {"mlp_layer_types": ["dense", "dense", "sparse"]},
    "deepseek_v32": _DEEPSEEK
    | {"model_type": "deepseek_v32", "index_n_heads": 20, "index_head_dim": 14, "index_topk": 7}
    | {"rope_parameters": _YARN | {"mscale": 0.7, "mscale_all_dim": 1.0}},
    "glm_moe_dsa": _DEEPSEEK
    | {"model_type": "glm_moe_dsa", "index_n_heads": 20, "index_head_dim": 14, "index_topk": 11}
    | {"n_group": 1, "topk_group": 1, "v_head_dim": 20, "num_hidden_layers": 4}
    | {"indexer_types": ["full", "full", "shared", "shared"]},
    "granitemoehybrid": _GRANITE_4
    | {"layer_types": ["mamba", "attention"], "position_embedding_type": "nope"}
    | {"mamba_n_heads": 6, "mamba_d_state": 10, "mamba_chunk_size": 16},
    "gemma4": _GEMMA
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0}
    | {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 3, "moe_intermediate_size": 20},
    "gemma4_small": _GEMMA
    | {"num_hidden_layers": 5, "num_kv_shared_layers": 3, "use_double_wide_mlp": True}
    | {"layer_types": ["sliding_attention", "full_attention"] * 2 + ["full_attention"]}
    | {"hidden_size_per_layer_input": 6},
    "granite_4_dense": _GRANITE_4
    | {"layer_types": ["attention"] * 2, "position_embedding_type": "rope", "mamba_n_heads": 6}
    | {"num_local_experts": 0, "num_experts_per_tok": 0, "attention_bias": True},
    "qwen4_moe": _QWEN4
    | {"model_type": "qwen4_moe_text", "num_hidden_layers": 3, "partial_rotary_factor": 0.25}
    | {"layer_types": ["linear_attention", "linear_attention", "full_attention"]}
    # An n-gram's gate is a square root. With the default seed one score is so near 0 that an error
    # of one bit in the weights moves Transformers' own gradients by 0.5%.
    | {"ple_layer_ids": [1, 2], "heads_per_ngram": 3, "seed": 1, "output_gate_type": "sigmoid"},
    "qwen4_exp": _QWEN4
    | {"model_type": "qwen4_exp_text", "layer_types": ["full_attention", "linear_attention"]}
    | {"ple_layer_ids": [2], "ngram_size": 4, "heads_per_ngram": 2, "ple_conv_kernel_size": 3}
    | {"indexer_compress_ratio": 3, "hc_count": 3, "seed": 7, "norm_topk_prob": False}
    | {"attention_bias": True, "tie_word_embeddings": True, "rope_parameters": _PARTIAL_YARN},
    "deepseek_v4": _DEEPSEEK_V4,
}


class TinyModels:
    def __init__(self, root):
        self.root, self.built = root, {}

    def model(self, name):
        if name not in self.built:
            torch.manual_seed(0)
            model = AutoModelForCausalLM.from_config(
                AutoConfig.for_model(**copy.deepcopy(_COMMON | CONFIGS[name]))
            ).eval()
            for key, tensor in model.state_dict().items():
                if "ple_embedding" in key and not tensor.is_floating_point():
                    continue  # the constants of a hash, which follow from the config
                if key.endswith("tid2eid"):
                    scores = torch.rand(len(tensor), model.config.n_routed_experts)
                    tensor.copy_(scores.topk(tensor.shape[1]).indices)
                    continue
                tensor.copy_(torch.randn_like(tensor) * 0.15 + ("norm" in key))
                if key.endswith(("router.scale", "per_expert_scale", "layer_scalar")):
                    tensor += 1
                if key.endswith("A_log"):  # from heads that forget at once to ones that hardly do
                    tensor += torch.linspace(-5, 2, len(tensor))
            model.save_pretrained(self.root / name)
            digit_tokenizer().save_pretrained(self.root / name)
            self.built[name] = model
        return self.built[name]

    def folder(self, name):
        self.model(name)
        return self.root / name

    def classifier(self, name):
        """The folder of that model with a head of one output, as Transformers writes it."""
        folder = self.root / f"{name}-classifier"
        if not folder.exists():
            model = AutoModelForSequenceClassification.from_pretrained(
                self.folder(name), num_labels=1
            )
            model.score.weight.data.normal_(std=0.3, generator=torch.Generator().manual_seed(0))
            model.save_pretrained(folder)
            digit_tokenizer().save_pretrained(folder)
        return folder

    def multimodal(self, name):
        """The folder of that Qwen3.5 as published: with a vision tower, MTP and a processor."""
        folder, text = self.root / f"{name}-multimodal", self.model(name)
        if folder.exists():
            return folder
        own = text.config.to_dict() | {"mtp_num_hidden_layers": 1}
        own["rope_parameters"] |= {"mrope_section": [1, 0, 1], "mrope_interleaved": True}
        vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
        config = AutoConfig.for_model(
            name,
            text_config=own,
            vision_config=vision | {"out_hidden_size": 48, "num_position_embeddings": 16},
            tie_word_embeddings=text.config.tie_word_embeddings,
            **IMAGE_TOKENS,
        )
        whole = AutoModelForImageTextToText.from_config(config)
        for tensor in whole.model.visual.state_dict().values():
            tensor.normal_(std=0.3)
        whole.model.language_model.load_state_dict(text.model.state_dict())
        whole.lm_head.load_state_dict(text.lm_head.state_dict())
        whole.save_pretrained(folder)
        tensors = load_file(folder / "model.safetensors") | {"mtp.fc.weight": torch.randn(48, 96)}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        digit_tokenizer().save_pretrained(folder)
        processor = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 16}
        (folder / "preprocessor_config.json").write_text(json.dumps(processor))
        return folder

    def override(self, name):
        return f"policy.model_name={self.folder(name)}"


def hf_logprobs(model, prompt, completion, temperature=1.0):
    tokens = torch.tensor([[*prompt, *completion]])
    logits = model(tokens).logits[0, len(prompt) - 1 : -1].float() / temperature
    return logits.log_softmax(-1).gather(1, tokens[0, len(prompt) :, None].long())[:, 0]


def hf_greedy(model, prompt, count, stop):
    tokens = list(prompt)
    with torch.no_grad():
        while len(tokens) < len(prompt) + count and (
            len(tokens) == len(prompt) or tokens[-1] not in stop
        ):
            tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
    return tokens[len(prompt) :]
