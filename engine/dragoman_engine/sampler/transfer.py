"""Host-to-device copies that do not synchronize with the device."""

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor


def upload_array(values: ArrayLike, dtype: DTypeLike, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(np.asarray(values, dtype))
    # A copy from pageable memory would first wait for all work that is enqueued on the device.
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def upload_column(values: ArrayLike, device: torch.device) -> Tensor:
    """Return one value for each row as float32 [rows, 1]."""
    return upload_array(values, np.float32, device)[:, None]


def select_rows(tensor: Tensor, indices: list[int]) -> Tensor:
    """Return `tensor[indices]` for ascending `indices`: a view if contiguous, otherwise a copy."""
    if indices[-1] - indices[0] < len(indices):
        return tensor[indices[0] : indices[-1] + 1]
    return tensor.index_select(0, upload_array(indices, np.int64, tensor.device))
