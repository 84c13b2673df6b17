"""The sizes of published models, with one layer of each kind. The rest are transformers' defaults."""


def sizes(kind, vocab_size, hidden_size, num_heads, num_kv_heads, head_size, width, **others):
    return {
        "model_type": kind,
        "vocab_size": vocab_size,
        "hidden_size": hidden_size,
        "num_attention_heads": num_heads,
        "num_key_value_heads": num_kv_heads,
        "head_dim": head_size,
        "intermediate_size": width,
        "num_hidden_layers": 2,
        **others,
    }


_ALTERNATING = ["sliding_attention", "full_attention"]
MODELS = {
    "llama-3.1-8b": sizes("llama", 128256, 4096, 32, 8, 128, 14336),
    "qwen3-0.6b": sizes("qwen3", 151936, 1024, 16, 8, 128, 3072),
    "gemma-2-9b": sizes("gemma2", 256000, 3584, 16, 8, 256, 14336),
    "phi-3-mini": sizes("phi3", 32064, 3072, 32, 32, 96, 8192, sliding_window=2047),
    "qwen3-30b-a3b": sizes("qwen3_moe", 151936, 2048, 32, 4, 128, 6144)
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True},
    "mixtral-8x7b": sizes("mixtral", 32000, 4096, 32, 8, 128, 14336, num_local_experts=8),
    "gpt-oss-20b": sizes("gpt_oss", 201088, 2880, 64, 8, 64, 2880)
    | {"num_local_experts": 32, "num_experts_per_tok": 4, "sliding_window": 128, "layer_types": _ALTERNATING},
    "qwen3.5-35b-a3b": sizes("qwen3_5_moe_text", 248320, 2048, 16, 2, 256, 512)
    | {
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "partial_rotary_factor": 0.25,
    },
    "deepseek-v3": sizes("deepseek_v3", 129280, 7168, 128, 128, 64, 18432)
    | {
        "n_routed_experts": 256,
        "num_experts_per_tok": 8,
        "n_group": 8,
        "topk_group": 4,
        "moe_intermediate_size": 2048,
        "first_k_dense_replace": 1,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
    },
    "gemma-4-26b-a4b": sizes("gemma4_text", 262144, 2816, 16, 8, 256, 2112)
    | {
        "enable_moe_block": True,
        "num_experts": 128,
        "top_k_experts": 8,
        "moe_intermediate_size": 704,
        "layer_types": _ALTERNATING,
        "sliding_window": 1024,
        "global_head_dim": 512,
        "num_global_key_value_heads": 2,
        "attention_k_eq_v": True,
        "hidden_size_per_layer_input": 0,
        "final_logit_softcapping": 30.0,
    },
}
WITH_PREDICTION_HEADS = ("qwen3.5-35b-a3b", "deepseek-v3")
