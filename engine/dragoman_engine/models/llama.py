"""The Llama decoder, which also runs Mistral, Qwen2 and Qwen3. A device supplies its operations."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from dragoman.contract.errors import InvalidRequest
from dragoman_engine.batch import Batch
from dragoman_engine.models.config import ModelConfig


class Linear(Protocol):
    """A linear layer with the adjacent elementwise operations, so that a device can fuse them."""

    def __call__(self, inputs: Tensor) -> Tensor:
        """Apply RMSNorm (optional), the weight, the bias (optional) and SwiGLU (optional)."""

    def accumulate_output(self, inputs: Tensor, *, residual: Tensor) -> None:
        """Compute `residual += self(inputs)`. Only for a layer without RMSNorm or SwiGLU."""


@dataclass(frozen=True, slots=True)
class AttentionParams:
    """The attention parameters that differ between layers."""

    layer_index: int
    sliding_window: int
    query_norm: Tensor | None  # [head_size]
    key_norm: Tensor | None  # [head_size]


class DeviceOps(Protocol):
    """The operations that the decoder needs from a device."""

    config: ModelConfig

    def load_weight(self, weight: Tensor) -> Tensor:
        """Return `weight` on the device, in the device's dtype."""

    def create_linear(
        self, weight: Tensor, bias: Tensor | None, norm_weight: Tensor | None, is_gated: bool
    ) -> Linear:
        """If `is_gated`, the output is silu(first half) * second half of the projection."""

    def compute_attention(self, qkv: Tensor, params: AttentionParams, batch: Batch) -> Tensor:
        """Apply RoPE, write the keys and values of all rows to the KV cache, and then attend.

        `qkv` is [rows, (head_count + 2 * kv_head_count) * head_size], and the result is
        [rows, head_count * head_size].
        """


class DecoderLayer:
    """The weights of one transformer block, with fused QKV and gate/up projections."""

    def __init__(self, device: DeviceOps, weights: Mapping[str, Tensor], index: int) -> None:
        config, prefix = device.config, f"model.layers.{index}."
        hidden_size, intermediate_size = config.hidden_size, config.intermediate_size
        query_size = config.head_count * config.head_size
        kv_size = config.kv_head_count * config.head_size

        def read_tensor(name: str, *shape: int) -> Tensor:
            return _read_tensor(weights, prefix + name, *shape)

        def load_qk_norm(name: str) -> Tensor | None:
            if not config.use_qk_norm:
                return None
            return device.load_weight(read_tensor(name, config.head_size))

        def fuse_linears(
            input_size: int,
            output_sizes: dict[str, int],
            norm_name: str = "",
            is_gated: bool = False,
        ) -> Linear:
            """Concatenate the projections that `output_sizes` names along their outputs."""
            parts = output_sizes.items()
            weight = torch.cat(
                [read_tensor(f"{name}.weight", size, input_size) for name, size in parts]
            )
            bias = None
            if any(f"{prefix}{name}.bias" in weights for name in output_sizes):
                bias = torch.cat([read_tensor(f"{name}.bias", size) for name, size in parts])
            norm_weight = read_tensor(norm_name, input_size) if norm_name else None
            return device.create_linear(weight, bias, norm_weight, is_gated)

        qkv_sizes = {
            "self_attn.q_proj": query_size,
            "self_attn.k_proj": kv_size,
            "self_attn.v_proj": kv_size,
        }
        self.qkv_proj = fuse_linears(hidden_size, qkv_sizes, "input_layernorm.weight")
        self.attention_params = AttentionParams(
            index,
            config.sliding_windows[index],
            load_qk_norm("self_attn.q_norm.weight"),
            load_qk_norm("self_attn.k_norm.weight"),
        )
        self.o_proj = fuse_linears(query_size, {"self_attn.o_proj": hidden_size})
        gate_up_sizes = {"mlp.gate_proj": intermediate_size, "mlp.up_proj": intermediate_size}
        self.gate_up_proj = fuse_linears(
            hidden_size, gate_up_sizes, "post_attention_layernorm.weight", is_gated=True
        )
        self.down_proj = fuse_linears(intermediate_size, {"mlp.down_proj": hidden_size})


class Decoder:
    """The complete model. The device applies `embedding` before `forward`, and `lm_head` after."""

    def __init__(self, device: DeviceOps, weights: Mapping[str, Tensor]) -> None:
        config = device.config
        shape = config.vocabulary_size, config.hidden_size
        self.device = device
        self.layers = [DecoderLayer(device, weights, index) for index in range(config.layer_count)]
        self.embedding = device.load_weight(
            _read_tensor(weights, "model.embed_tokens.weight", *shape)
        )
        is_tied = config.tie_word_embeddings and "lm_head.weight" not in weights
        head_weight = self.embedding if is_tied else _read_tensor(weights, "lm_head.weight", *shape)
        norm_weight = _read_tensor(weights, "model.norm.weight", config.hidden_size)
        self.lm_head = device.create_linear(head_weight, None, norm_weight, is_gated=False)

    def forward(self, hidden_states: Tensor, batch: Batch) -> None:
        """Run all layers, updating `hidden_states` ([rows, hidden_size]) in place."""
        for layer in self.layers:
            attention_output = self.device.compute_attention(
                layer.qkv_proj(hidden_states), layer.attention_params, batch
            )
            layer.o_proj.accumulate_output(attention_output, residual=hidden_states)
            layer.down_proj.accumulate_output(
                layer.gate_up_proj(hidden_states), residual=hidden_states
            )


def _read_tensor(weights: Mapping[str, Tensor], name: str, *shape: int) -> Tensor:
    """Return the tensor `name`. It must have exactly `shape`, as the kernels check no bounds."""
    if name not in weights:
        raise InvalidRequest(f"the model's weights lack the tensor {name}")
    if (tensor := weights[name]).shape != shape:
        raise InvalidRequest(
            f"{name} is {[*tensor.shape]}, but config.json implies the shape {[*shape]}"
        )
    return tensor
