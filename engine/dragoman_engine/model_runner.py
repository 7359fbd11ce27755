"""Select a device, load the model onto it, and run forward passes over its paged KV cache."""

import logging
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor

from dragoman.contract.errors import InvalidRequest
from dragoman_engine.batch import PAGE_TOKENS, SequenceChunk, count_pages
from dragoman_engine.devices.cpu.device import CpuDevice
from dragoman_engine.devices.cpu.gemm import detect_instruction_sets
from dragoman_engine.devices.reference import ReferenceDevice
from dragoman_engine.models.config import ModelConfig, read_config
from dragoman_engine.models.loader import Checkpoint
lazy from dragoman_engine.devices.cuda.device import CudaDevice

logger = logging.getLogger(__name__)

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


class ModelRunner:
    """A loaded model and its KV cache: takes sequence chunks and returns logits."""

    page_tokens = PAGE_TOKENS

    def __init__(
        self, device: ReferenceDevice, parameter_count: int, kv_cache_tokens: int | None
    ) -> None:
        self.device = str(device.torch_device)
        self.is_asynchronous = device.is_asynchronous
        self.dtype = str(device.dtype).removeprefix("torch.")
        self.architecture = device.config.architecture
        self.context_tokens = device.config.context_tokens
        self.vocabulary_size = device.config.vocabulary_size
        self.parameter_count = parameter_count
        self.page_count = count_pages(kv_cache_tokens or device.estimate_kv_cache_tokens())
        try:
            device.allocate_kv_cache(self.page_count)
        except (OSError, RuntimeError) as exc:
            message = f"is too large for {self.device} at {self.page_count * PAGE_TOKENS}: {exc}"
            raise InvalidRequest(message, field="cache_tokens") from exc
        self._device = device

    @classmethod
    def load(
        cls,
        model_directory: Path,
        *,
        device: str | None = None,
        dtype: str | None = None,
        kv_cache_tokens: int | None = None,
    ) -> ModelRunner:
        """Load a model. The defaults are CUDA if available, bfloat16, and the device's estimate."""
        torch_device = _resolve_torch_device(device)
        torch_dtype = _resolve_dtype(dtype, torch_device)
        config, weights = read_config(model_directory), Checkpoint(model_directory)
        return cls(
            _create_device(config, weights, torch_device, torch_dtype),
            weights.parameter_count,
            kv_cache_tokens,
        )

    @torch.no_grad()
    def launch_forward(self, chunks: Sequence[SequenceChunk]) -> Tensor:
        """Return float32 logits [logit offsets of all chunks, vocabulary_size].

        On a GPU this does not synchronize. On a CPU the next call overwrites the result. The keys
        and values of all chunks are cached before attention runs, so a chunk may read pages that
        another chunk of the same batch fills.
        """
        for chunk in chunks:  # The kernels check no bounds.
            assert 0 <= min(chunk.token_ids) <= max(chunk.token_ids) < self.vocabulary_size
            assert chunk.end <= self.context_tokens
            assert max(chunk.page_table) < self.page_count
        return self._device.compute_logits(chunks)

    def copy_page(self, source: int, target: int) -> None:
        """Copy a KV cache page, after all earlier forward passes and before the next one."""
        self._device.get_page(target).copy_(self._device.get_page(source))


def _create_device(
    config: ModelConfig,
    weights: Mapping[str, Tensor],
    torch_device: torch.device,
    dtype: torch.dtype,
) -> ReferenceDevice:
    if torch_device.type == "cpu" and CpuDevice.supports_model(config, dtype):
        return CpuDevice(config, weights, dtype, detect_instruction_sets(dtype)[0])
    if torch_device.type == "cuda" and find_spec("triton"):
        return CudaDevice(config, weights, torch_device, dtype)
    logger.warning(
        "No optimized kernels support this model in %s on %s: using the PyTorch reference device",
        dtype,
        torch_device,
    )
    return ReferenceDevice(config, weights, torch_device, dtype)


def _resolve_torch_device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        if device.type not in ("cpu", "cuda"):
            raise InvalidRequest(f"must be cpu, cuda or cuda:N, got {name}", field="device")
        # Allocating a tensor checks that the device exists, and resolves its index.
        return torch.empty(1, device=device).device
    except (AssertionError, ImportError, RuntimeError) as exc:
        message = str(exc).partition("\n")[0]
        raise InvalidRequest(f"cannot be {name}: {message}", field="device") from exc


def _resolve_dtype(name: str | None, device: torch.device) -> torch.dtype:
    if name is None:
        is_pre_ampere = device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)
        return torch.float16 if is_pre_ampere else torch.bfloat16
    if name not in DTYPES:
        raise InvalidRequest(f"must be one of {', '.join(DTYPES)}, got {name}", field="dtype")
    return DTYPES[name]
