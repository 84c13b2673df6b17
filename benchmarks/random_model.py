"""Writes random weights in the shape of a 1.5B Llama with 128-wide heads, to time a larger model."""

import argparse
import shutil
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from headrace.models.files import fetch_model

SHAPE = {
    "hidden_size": 1536,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "intermediate_size": 8960,
    "tie_word_embeddings": True,
    "initializer_range": 0.02,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.random_model", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Llama model")
    args = parser.parse_args()

    source = fetch_model(args.tokenizer, weights=False)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.from_pretrained(source, **SHAPE), dtype=torch.bfloat16
    )
    model.save_pretrained(args.folder)
    for pattern in ("tokenizer*.json", "special_tokens_map.json", "*.jinja"):
        for file in source.glob(pattern):
            shutil.copyfile(file, args.folder / file.name)


if __name__ == "__main__":
    main()
