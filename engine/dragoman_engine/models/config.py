"""Read `config.json` into the hyperparameters in which Llama, Mistral, Qwen2 and Qwen3 differ."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from torch import Tensor
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from dragoman.contract.errors import InvalidRequest

ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
"""The supported architecture of each `model_type`."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelConfig:
    """The hyperparameters of a decoder with grouped-query attention (GQA) and RoPE."""

    architecture: str
    vocabulary_size: int
    context_tokens: int
    hidden_size: int
    intermediate_size: int
    head_count: int
    kv_head_count: int
    head_size: int
    norm_epsilon: float
    use_qk_norm: bool
    tie_word_embeddings: bool
    sliding_windows: tuple[int, ...]
    """For each layer, the number of positions that a token attends to, including its own."""
    rope_frequencies: Tensor  # [head_size / 2]
    rope_scale: float

    @property
    def layer_count(self) -> int:
        return len(self.sliding_windows)

    @property
    def gqa_group_size(self) -> int:
        """The number of query heads that share one KV head."""
        return self.head_count // self.kv_head_count

    @property
    def kv_elements_per_token(self) -> int:
        """The number of KV cache elements of one token, over all layers."""
        return self.layer_count * 2 * self.kv_head_count * self.head_size

    def build_cos_sin_cache(self) -> Tensor:
        """Return the scaled RoPE table: float32 [context_tokens, 2 (cos, sin), head_size / 2]."""
        angles = torch.outer(torch.arange(self.context_tokens).float(), self.rope_frequencies)
        return torch.stack([angles.cos(), angles.sin()], dim=1) * self.rope_scale


def read_config(model_directory: Path) -> ModelConfig:
    """Parse and validate the model's `config.json`.

    Safe to call from any thread: its tensors are too small to start PyTorch's worker threads.
    """
    path = model_directory / "config.json"
    try:
        fields = dict(json.loads(path.read_text("utf-8-sig")))
        _check_supported(fields)
        hf_config: Any = AutoConfig.for_model(**fields)
    except (OSError, TypeError, ValueError, StrictDataclassError) as exc:
        raise InvalidRequest(f"cannot read {path}: {' '.join(str(exc).split())}") from exc
    head_count, kv_head_count = hf_config.num_attention_heads, hf_config.num_key_value_heads
    if kv_head_count < 1 or head_count % kv_head_count:
        raise InvalidRequest(
            f"{path} has {head_count} attention heads, which is not a multiple of "
            f"num_key_value_heads, {kv_head_count}"
        )
    head_size = getattr(hf_config, "head_dim", None) or hf_config.hidden_size // head_count
    context_tokens = _get_context_tokens(hf_config)
    rope_frequencies, rope_scale = _compute_rope_parameters(hf_config, head_size)
    windows = _get_sliding_windows(hf_config)
    return ModelConfig(
        architecture=ARCHITECTURES[hf_config.model_type],
        vocabulary_size=hf_config.vocab_size,
        context_tokens=context_tokens,
        hidden_size=hf_config.hidden_size,
        intermediate_size=hf_config.intermediate_size,
        head_count=head_count,
        kv_head_count=kv_head_count,
        head_size=head_size,
        norm_epsilon=hf_config.rms_norm_eps,
        use_qk_norm=hf_config.model_type == "qwen3",
        tie_word_embeddings=hf_config.tie_word_embeddings,
        sliding_windows=tuple(window or context_tokens for window in windows),
        rope_frequencies=rope_frequencies,
        rope_scale=rope_scale,
    )


def _check_supported(fields: dict[str, Any]) -> None:
    model_type = fields.get("model_type")
    expected = ARCHITECTURES.get(str(model_type))
    architecture = (fields.get("architectures") or [expected or model_type])[0]
    if architecture != expected or architecture is None:
        raise make_unsupported_error(f"the architecture {architecture}")
    if fields.get("quantization_config"):
        raise make_unsupported_error("quantized weights")
    if (activation := fields.get("hidden_act", "silu")) not in ("silu", "swish"):
        raise make_unsupported_error(f"the activation {activation}")


def make_unsupported_error(feature: str) -> InvalidRequest:
    return InvalidRequest(
        f"the engine runs unquantized {', '.join(ARCHITECTURES.values())}, and this model has "
        f"{feature}. Serve it with vLLM, llama.cpp or Ollama, and put the gateway in front: "
        "dragoman serve --backend URL"
    )


def _get_sliding_windows(hf_config: Any) -> list[int | None]:
    """Return each layer's window size, or None for a layer with full attention."""
    if hf_config.model_type == "llama":
        return [None] * int(hf_config.num_hidden_layers)
    default_layer_types = ["sliding_attention"] * hf_config.num_hidden_layers
    layer_types = getattr(hf_config, "layer_types", None) or default_layer_types
    return [
        hf_config.sliding_window if layer_type == "sliding_attention" else None
        for layer_type in layer_types
    ]


def _get_context_tokens(hf_config: Any) -> int:
    rope = hf_config.rope_parameters
    match rope["rope_type"]:
        case "yarn" if rope["factor"]:
            # Qwen's instructions add `factor` without raising max_position_embeddings.
            scaled_length = int(rope["original_max_position_embeddings"] * rope["factor"])
            return max(scaled_length, int(hf_config.max_position_embeddings))
        case "longrope":
            # Past this length the frequencies change, which would invalidate the cached keys.
            # The same holds for dynamic scaling past max_position_embeddings.
            return int(rope["original_max_position_embeddings"])
        case _:
            return int(hf_config.max_position_embeddings)


def _compute_rope_parameters(hf_config: Any, head_size: int) -> tuple[Tensor, float]:
    """Return the inverse frequencies and the attention scaling factor."""
    rope_type = hf_config.rope_parameters["rope_type"]
    if rope_type == "default":
        exponents = torch.arange(0, head_size, 2) / head_size
        frequencies, scale = 1 / hf_config.rope_parameters["rope_theta"] ** exponents, 1.0
    elif rope_type in ROPE_INIT_FUNCTIONS:
        frequencies, scale = ROPE_INIT_FUNCTIONS[rope_type](hf_config)
    else:
        raise make_unsupported_error(f"the RoPE scaling {rope_type}")
    if 2 * len(frequencies) != head_size:
        raise make_unsupported_error("partial rotary embeddings")
    return frequencies, scale
