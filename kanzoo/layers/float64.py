"""Selects the device for least-squares fits in float64, which Apple's MPS backend does not support."""

import copy

import torch
from torch import nn


def get_float64_device(device: torch.device) -> torch.device:
    """Return `device` if it supports float64, and otherwise the CPU."""
    return torch.device("cpu") if device.type == "mps" else device


def to_float64_device[ModuleT: nn.Module](module: ModuleT) -> ModuleT:
    """Return `module` if its device supports float64, and otherwise a copy on the CPU."""
    device = next(module.parameters()).device
    return module if get_float64_device(device) == device else copy.deepcopy(module).cpu()
