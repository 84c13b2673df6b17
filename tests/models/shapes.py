"""Arguments for `save_tiny_model`: every family, and sizes that try the kernels' edges."""


def rotary(kind, **parameters):
    return {"rope_type": kind, "rope_theta": 10000.0, **parameters}


DENSE = {
    "grouped": {},
    "ungrouped-tied": {"num_attention_heads": 2, "num_key_value_heads": 2, "tie_word_embeddings": True},
    "odd-sizes-biases": {
        "vocab_size": 211,
        "hidden_size": 72,
        "intermediate_size": 101,
        "num_attention_heads": 3,
        "num_key_value_heads": 1,
        "attention_bias": True,
        "mlp_bias": True,
    },
    "bfloat16-weights-tied": {
        "dtype": "bfloat16",
        "vocab_size": 211,
        "hidden_size": 72,
        "intermediate_size": 101,
        "tie_word_embeddings": True,
    },
    "llama3-head-128": {
        "head_dim": 128,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "rope_parameters": rotary(
            "llama3",
            factor=8.0,
            low_freq_factor=1.0,
            high_freq_factor=4.0,
            original_max_position_embeddings=64,
        ),
    },
    "yarn-head-80": {
        "head_dim": 80,
        "num_hidden_layers": 1,
        "rope_parameters": rotary("yarn", factor=4.0, original_max_position_embeddings=128),
    },
    "linear-seven-heads-a-group": {
        "hidden_size": 140,
        "num_attention_heads": 7,
        "num_key_value_heads": 1,
        "rms_norm_eps": 0.01,
        "rope_parameters": rotary("linear", factor=2.0),
    },
    "longrope-head-64": {
        "head_dim": 64,
        "num_attention_heads": 2,
        "rope_parameters": rotary(
            "longrope",
            factor=4.0,
            original_max_position_embeddings=128,
            short_factor=[1.0] * 32,
            long_factor=[1 + i / 8 for i in range(32)],
        ),
    },
    # More rows than are packed at a time.
    "sharded-wide": {"vocab_size": 1100, "intermediate_size": 530, "max_shard_size": "300KB"},
    # Windows that end inside a block, and before, at and after the edge of a span.
    "mistral": {"kind": "mistral", "sliding_window": 37},
    "qwen2": {"kind": "qwen2", "use_sliding_window": True, "sliding_window": 128, "max_window_layers": 1},
    "qwen3": {"kind": "qwen3", "head_dim": 24, "tie_word_embeddings": True},
    "phi3": {
        "kind": "phi3",
        "sliding_window": 150,
        "original_max_position_embeddings": 128,
        "rope_parameters": rotary(
            "longrope", partial_rotary_factor=0.75, short_factor=[1.0] * 6, long_factor=[1.0, 2.0, 3.0] * 2
        ),
    },
    "gemma": {"kind": "gemma", "head_dim": 32, "tie_word_embeddings": True},
    "gemma2": {
        "kind": "gemma2",
        "head_dim": 32,
        "sliding_window": 20,
        "query_pre_attn_scalar": 20,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
    },
    "gemma3": {
        "kind": "gemma3_text",
        "head_dim": 32,
        "sliding_window": 129,
        "query_pre_attn_scalar": 40,
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_parameters": {
            "sliding_attention": rotary("default"),
            "full_attention": rotary("linear", factor=8.0, rope_theta=1e6),
        },
    },
}
_QWEN_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
_GROUPED_EXPERTS = {
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "moe_intermediate_size": 24,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.5,
}
_DELTA_NETS = {
    "head_dim": 32,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    # A head's output can nearly cancel. With a small epsilon, its norm then magnifies rounding tenfold.
    "rms_norm_eps": 0.05,
}
_LATENT = {
    "kind": "deepseek_v3",
    "num_key_value_heads": 4,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 16,
    "v_head_dim": 20,
    **_GROUPED_EXPERTS,
}
_GEMMA4 = {"kind": "gemma4_text", "head_dim": 16, "global_head_dim": 32, "sliding_window": 37}
_QWEN3_TOWER = {
    "depth": 2,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "out_hidden_size": 64,
    "num_position_embeddings": 16,
}
# One for each family beyond the dense Llama-like ones.
FAMILIES = {
    "qwen3-moe": {"kind": "qwen3_moe", "head_dim": 24, "norm_topk_prob": True, **_QWEN_EXPERTS},
    "mixtral": {"kind": "mixtral", "num_local_experts": 4, "sliding_window": 37},
    "granitemoe": {
        "kind": "granitemoe",
        "num_local_experts": 6,
        "intermediate_size": 48,
        "rms_norm_eps": 0.01,
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.2,
        "residual_multiplier": 0.4,
        "logits_scaling": 1.5,
    },
    "glm4-moe": {
        "kind": "glm4_moe",
        "head_dim": 32,
        "attention_bias": True,
        "use_qk_norm": True,
        **_GROUPED_EXPERTS,
    },
    "gpt-oss": {
        "kind": "gpt_oss",
        "head_dim": 16,
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
        "intermediate_size": 40,
        "sliding_window": 20,
        "rope_parameters": rotary("yarn", factor=4.0, truncate=False, original_max_position_embeddings=128),
    },
    "qwen3-next": {
        "kind": "qwen3_next",
        "shared_expert_intermediate_size": 24,
        **_QWEN_EXPERTS,
        **_DELTA_NETS,
    },
    "qwen3.5": {"kind": "qwen3_5_text", **_DELTA_NETS},
    "qwen3.5-moe": {
        "kind": "qwen3_5_moe",
        "shared_expert_intermediate_size": 24,
        "vision_config": _QWEN3_TOWER,
        **_QWEN_EXPERTS,
        **_DELTA_NETS,
    },
    "deepseek-v3": {
        **_LATENT,
        "q_lora_rank": 48,
        "rope_parameters": rotary(
            "yarn", factor=4.0, original_max_position_embeddings=128, mscale=1.0, mscale_all_dim=1.0
        ),
    },
    "gemma4-moe": {
        **_GEMMA4,
        "layer_types": ["sliding_attention", "full_attention"],
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 6,
        "top_k_experts": 2,
        "moe_intermediate_size": 24,
        "final_logit_softcapping": 5.0,
        "use_bidirectional_attention": "vision",
    },
    "gemma4-shared-caches": {
        **_GEMMA4,
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "intermediate_size": 48,
        "hidden_size_per_layer_input": 16,
        "vocab_size_per_layer_input": 300,
    },
    "qwen3-vl-moe": {
        "kind": "qwen3_vl_moe",
        "head_dim": 32,
        "rope_parameters": rotary("default", mrope_section=[6, 5, 5], mrope_interleaved=True),
        "vision_config": _QWEN3_TOWER | {"deepstack_visual_indexes": [0]},
        **_QWEN_EXPERTS,
    },
}
# Their other options, and their relatives.
VARIANTS = {
    "qwen3-moe-partly-dense": {
        "kind": "qwen3_moe",
        "num_hidden_layers": 4,
        "decoder_sparse_step": 2,
        "mlp_only_layers": [3],
        "use_sliding_window": True,
        "sliding_window": 50,
        **_QWEN_EXPERTS,
    },
    "deepseek-v3-plain-queries": {
        **_LATENT,
        "q_lora_rank": None,
        "rope_interleave": False,
        "attention_bias": True,
        "norm_topk_prob": False,
        "n_shared_experts": 2,
    },
    "qwen3-vl": {
        "kind": "qwen3_vl",
        "head_dim": 32,
        "rope_parameters": rotary("default", mrope_section=[6, 5, 5], mrope_interleaved=True),
        "vision_config": _QWEN3_TOWER | {"deepstack_visual_indexes": [0, 1]},
    },
    "qwen2.5-vl": {
        "kind": "qwen2_5_vl",
        "rope_parameters": rotary("default", mrope_section=[2, 3, 3]),
        "vision_config": {
            "depth": 1,
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_heads": 2,
            "out_hidden_size": 64,
        },
    },
}
SHAPES = DENSE | FAMILIES | VARIANTS
ON_THE_FALLBACK = {
    "gpt2": {"kind": "gpt2", "scale_attn_by_inverse_layer_idx": True},
    "phi2": {"kind": "phi"},
    "phimoe": {"kind": "phimoe", "num_local_experts": 4, "sliding_window": 37},
    "qwen2-moe": {
        "kind": "qwen2_moe",
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 32,
        "use_sliding_window": True,
        "sliding_window": 37,
    },
    "llama-with-another-activation": {"hidden_act": "relu"},
}
