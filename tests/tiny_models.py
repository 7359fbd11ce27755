"""Small models with random weights, which load quickly. They use SmolLM2's tokenizer."""

import shutil
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from transformers import AutoConfig, AutoModelForCausalLM

TOKENIZER_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY_CONFIG = {
    "vocab_size": 49152,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": True,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def write_tiny_weights(directory, architecture="llama", *, max_shard_size="1GB", **config) -> Path:
    """Write a config and deterministic weights. `config` overrides fields of TINY_CONFIG."""
    hf_config = AutoConfig.for_model(architecture, **TINY_CONFIG | config)
    model = AutoModelForCausalLM.from_config(hf_config)
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        # The default biases of 0 and norm weights of 1 would hide a bug that skips them.
        parameter.data.normal_(1.0 if "norm" in name else 0.0, 0.15, generator=generator)
    model.to(torch.bfloat16).save_pretrained(directory, max_shard_size=max_shard_size)
    return Path(directory)


def write_tiny_model(directory, architecture="llama", **config) -> Path:
    """Call `write_tiny_weights`, and add the tokenizer files from the Hugging Face Hub."""
    write_tiny_weights(directory, architecture, **config)
    for name in "tokenizer.json", "tokenizer_config.json":
        shutil.copyfile(hf_hub_download(TOKENIZER_MODEL, name), Path(directory) / name)
    return Path(directory)
