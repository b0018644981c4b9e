"""Constants that are used on whichever device a layer happens to be."""

import numpy as np
import torch
from torch import Tensor


class OnDevice(dict[torch.device, Tensor]):
    """``copies[device]`` copies a value there once, not at every layer of every decoding step."""

    def __init__(self, value: Tensor | np.ndarray) -> None:
        self._value = torch.as_tensor(value)

    def __missing__(self, device: torch.device) -> Tensor:
        # Waiting for the copy would stop the host from queueing work ahead of the GPU.
        with torch.inference_mode(False):
            self[device] = self._value.to(device, non_blocking=device.type == "cuda", copy=True)
        return self[device]
