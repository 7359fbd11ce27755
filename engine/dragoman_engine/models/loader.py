"""Load safetensors checkpoints lazily, from one file or from shards."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from dragoman.contract.errors import InvalidRequest
from dragoman_engine.models.config import make_unsupported_error

_SUPPORTED_DTYPES = frozenset({"BF16", "F16", "F32", "F64"})
_QUANTIZATION_TENSOR_PATTERN = re.compile(
    r"[._](scales?|scale_inv|scale_2|zero_point|q?zeros|absmax|SCB|biases)$"
)
"""The scales and zero points of compressed-tensors, ModelOpt, GPTQ, AWQ, bitsandbytes and MLX."""


class Checkpoint(Mapping[str, Tensor]):
    """A model's tensors by name. Each lookup reads its tensor from disk."""

    def __init__(self, model_directory: Path) -> None:
        self._paths_by_name: dict[str, Path] = {}
        self.parameter_count = 0
        try:
            for path in _list_shards(model_directory):
                with safe_open(path, "pt") as file:
                    for name in file.offset_keys():
                        self._paths_by_name[name] = path
                        tensor_slice = file.get_slice(name)
                        _reject_quantized_tensor(name, tensor_slice.get_dtype())
                        self.parameter_count += math.prod(tensor_slice.get_shape())
        except (OSError, KeyError, TypeError, ValueError, SafetensorError) as exc:
            raise InvalidRequest(
                f"cannot read the safetensors weights in {model_directory}: {exc}"
            ) from exc

    def __getitem__(self, name: str) -> Tensor:
        # One memory mapping per lookup, so that freeing the tensor also unmaps the file's pages.
        with safe_open(self._paths_by_name[name], "pt") as file:
            tensor: Tensor = file.get_tensor(name)
        return tensor

    def __contains__(self, name: object) -> bool:
        return name in self._paths_by_name

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths_by_name)

    def __len__(self) -> int:
        return len(self._paths_by_name)


def _reject_quantized_tensor(name: str, dtype: str) -> None:
    """Detect quantization that config.json omits. Without their scales, weights produce noise."""
    # Old versions of transformers saved the integer buffer `position_ids`, which is not a weight.
    if dtype not in _SUPPORTED_DTYPES and not name.endswith("position_ids"):
        raise make_unsupported_error(f"quantized weights ({name} has the dtype {dtype})")
    if _QUANTIZATION_TENSOR_PATTERN.search(name):
        raise make_unsupported_error(f"quantized weights ({name} is a scale or a zero point)")


def _list_shards(model_directory: Path) -> list[Path]:
    index_path = model_directory / "model.safetensors.index.json"
    if not index_path.exists():
        return [model_directory / "model.safetensors"]
    file_names = dict(json.loads(index_path.read_text("utf-8-sig"))["weight_map"]).values()
    return [model_directory / file_name for file_name in sorted(set(file_names))]
