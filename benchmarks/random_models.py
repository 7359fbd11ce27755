"""Create models with realistic shapes and random weights, without network access."""

import json
from pathlib import Path

import torch
import transformers
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoModelForCausalLM, LlamaConfig

_LLAMA_3 = {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8}
SHAPES = {
    "1B": _LLAMA_3 | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16},
    "8B": _LLAMA_3 | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
    "tiny": {"vocab_size": 2048, "num_attention_heads": 2, "num_key_value_heads": 1}
    | {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1},
}


def write_random_model(directory, shape_name, device):
    """Write the weights and a tokenizer to `directory`, and return the transformers model."""
    config = LlamaConfig(**SHAPES[shape_name], bos_token_id=None, eos_token_id=0)
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.save_pretrained(directory, max_shard_size="4GB")

    # The cost of a token bitmask depends on the vocabulary, so train it on real Python source.
    tokenizer = ByteLevelBPETokenizer()
    packages = Path(torch.__file__).parent, Path(transformers.__file__).parent
    sources = [str(path) for package in packages for path in sorted(package.rglob("*.py"))]
    tokenizer.train(sources[: config.vocab_size // 16], config.vocab_size, 1, False, ["<|end|>"])
    tokenizer.save(str(directory / "tokenizer.json"))
    template = "{% for message in messages %}{{ message.content }}\n{% endfor %}"
    tokenizer_config = {"eos_token": "<|end|>", "chat_template": template}
    (directory / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    return model
