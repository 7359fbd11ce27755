"""The reference implementation in stock PyTorch. The optimized devices must match its logits."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from dragoman_engine.batch import PAGE_TOKENS, Batch, SequenceChunk, count_rows, pack_batch
from dragoman_engine.models.config import ModelConfig
from dragoman_engine.models.llama import AttentionParams, Decoder, Linear

_MAX_DEFAULT_CACHE_TOKENS = 32_768
_MAX_DEFAULT_CACHE_BYTES = 4 << 30


@dataclass(frozen=True, slots=True)
class ReferenceLinear:
    """An unfused Linear."""

    weight: Tensor  # [output_size, input_size]
    bias: Tensor | None
    norm_weight: Tensor | None
    epsilon: float
    activation: Callable[[Tensor], Tensor] | None

    def __call__(self, inputs: Tensor) -> Tensor:
        inputs = _apply_rms_norm(inputs, self.norm_weight, self.epsilon)
        outputs = F.linear(inputs, self.weight, self.bias)
        return self.activation(outputs) if self.activation else outputs

    def accumulate_output(self, inputs: Tensor, *, residual: Tensor) -> None:
        residual.addmm_(inputs, self.weight.T)
        if self.bias is not None:
            residual += self.bias


class ReferenceDevice:
    """One model and its KV cache on any torch device, and the base of the optimized devices.

    Call `allocate_kv_cache` before the first `compute_logits`.
    """

    tile_tokens = 256
    """The maximum number of rows in one attention tile."""
    kv_cache: Tensor

    def __init__(
        self,
        config: ModelConfig,
        weights: Mapping[str, Tensor],
        torch_device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self.config = config
        self.torch_device = torch_device
        self.dtype = dtype
        self.cos_sin_cache = config.build_cos_sin_cache().to(torch_device)
        self.decoder = Decoder(self, weights)

    @property
    def is_asynchronous(self) -> bool:
        """Whether the host can do other work while a forward pass runs."""
        return self.torch_device.type == "cuda"

    def estimate_kv_cache_tokens(self) -> int:
        """Return the default KV cache size, which is limited as other processes share the host."""
        bytes_per_token = self.config.kv_elements_per_token * self.dtype.itemsize
        return min(_MAX_DEFAULT_CACHE_TOKENS, _MAX_DEFAULT_CACHE_BYTES // bytes_per_token)

    def allocate_kv_cache(self, page_count: int) -> None:
        config, slot_count = self.config, page_count * PAGE_TOKENS
        shape = config.layer_count, 2, slot_count, config.kv_head_count, config.head_size
        self.kv_cache = torch.empty(shape, device=self.torch_device, dtype=self.dtype)

    def get_page(self, index: int) -> Tensor:
        """Return a view of the page's keys and values in all layers."""
        return self.kv_cache.narrow(2, index * PAGE_TOKENS, PAGE_TOKENS)

    def compute_logits(self, chunks: Sequence[SequenceChunk]) -> Tensor:
        """Run one forward pass. `ModelRunner.launch_forward` states the contract."""
        row_count, logit_count = count_rows(chunks)
        buffer = pack_batch(chunks, row_count, self.tile_tokens)
        batch = Batch.from_buffer(buffer.to(self.torch_device, non_blocking=True), row_count)
        hidden_states = self.decoder.embedding[batch.token_ids]
        self.decoder.forward(hidden_states, batch)
        return self.decoder.lm_head(hidden_states[batch.logit_indices[:logit_count]]).float()

    def load_weight(self, weight: Tensor) -> Tensor:
        return weight.to(self.torch_device, self.dtype)

    def create_linear(
        self, weight: Tensor, bias: Tensor | None, norm_weight: Tensor | None, is_gated: bool
    ) -> Linear:
        bias, norm_weight = (
            None if tensor is None else self.load_weight(tensor) for tensor in (bias, norm_weight)
        )
        activation = self.silu_and_mul if is_gated else None
        return ReferenceLinear(
            self.load_weight(weight), bias, norm_weight, self.config.norm_epsilon, activation
        )

    def silu_and_mul(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=1)
        return F.silu(gate).mul_(up)

    def compute_attention(self, qkv: Tensor, params: AttentionParams, batch: Batch) -> Tensor:
        config, layer_cache = self.config, self.kv_cache[params.layer_index]
        heads = qkv.view(len(qkv), -1, config.head_size)
        queries, keys, values = heads.tensor_split(
            [config.head_count, -config.kv_head_count], dim=1
        )
        queries = self._apply_rope(queries, params.query_norm, batch.positions)
        layer_cache[0, batch.slots] = self._apply_rope(keys, params.key_norm, batch.positions)
        layer_cache[1, batch.slots] = values
        positions, tile_outputs = batch.positions.tolist(), []
        tile_count = int(batch.sizes[1])
        for first_row, row_count, table_offset in batch.tiles[:tile_count].tolist():
            key_positions = torch.arange(positions[first_row] + row_count, device=self.torch_device)
            pages = batch.page_tables[table_offset + key_positions // PAGE_TOKENS]
            slots = pages * PAGE_TOKENS + key_positions % PAGE_TOKENS
            keys, values = layer_cache[:, slots].transpose(1, 2)[:, None]
            distance = key_positions[-row_count:, None] - key_positions
            output = F.scaled_dot_product_attention(
                queries[None, first_row : first_row + row_count].transpose(1, 2),
                keys,
                values,
                attn_mask=(distance >= 0) & (distance < params.sliding_window),
                enable_gqa=True,
            )
            tile_outputs.append(output[0].transpose(0, 1).flatten(1))
        return torch.cat(tile_outputs)

    def _apply_rope(self, heads: Tensor, norm_weight: Tensor | None, positions: Tensor) -> Tensor:
        """Apply the optional QK norm and then RoPE to `heads`, [rows, heads, head_size]."""
        cos, sin = self.cos_sin_cache[positions, :, None].unbind(1)
        low, high = _apply_rms_norm(heads, norm_weight, self.config.norm_epsilon).chunk(2, dim=-1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(self.dtype)


def _apply_rms_norm(inputs: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
    return inputs if weight is None else F.rms_norm(inputs, weight.shape, weight, epsilon)
