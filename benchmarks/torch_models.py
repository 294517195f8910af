"""The built-in networks in idiomatic PyTorch, and a loader for noisy_sed's weights."""

from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional


def _create_batch_norm(channel_count: int) -> nn.BatchNorm2d:
    return nn.BatchNorm2d(channel_count, eps=1e-3, momentum=0.01)


def _create_norm_relu(channel_count: int) -> list[nn.Module]:
    return [_create_batch_norm(channel_count), nn.ReLU(inplace=True)]


class Baseline(nn.Module):
    """The reference for `noisy_sed.models.Baseline`."""

    def __init__(self, class_count: int, frame_count: int = 100, band_count: int = 96, dropout_rate: float = 0.5):
        super().__init__()
        self.features = nn.Sequential(
            *_create_norm_relu(1), nn.Conv2d(1, 24, 5, padding=2), *_create_norm_relu(24), nn.MaxPool2d((4, 2)),
            *_create_norm_relu(24), nn.Conv2d(24, 48, 5, padding=2), *_create_norm_relu(48), nn.MaxPool2d((4, 2)),
            *_create_norm_relu(48), nn.Conv2d(48, 48, 5, padding=2), *_create_norm_relu(48),
        )  # fmt: skip
        self.hidden = nn.Linear(frame_count // 16 * (band_count // 4) * 48, 64)
        self.logits = nn.Linear(64, class_count)
        self.dropout = nn.Dropout(dropout_rate)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.features(x).permute(0, 2, 3, 1).flatten(1)
        return self.logits(self.dropout(self.hidden(self.dropout(x)).relu()))

    def compute_l2_penalty(self) -> torch.Tensor:
        """Returns the sum of the squared weights of the regularised layers."""
        return self.hidden.weight.square().sum() + self.logits.weight.square().sum()


class Block(nn.Module):
    """The reference for `noisy_sed.models.cnn.Block`."""

    def __init__(self, channel_count: int, filter_count: int):
        super().__init__()
        self.branch = nn.Sequential(
            *_create_norm_relu(channel_count), nn.Conv2d(channel_count, filter_count, 1),
            *_create_norm_relu(filter_count), nn.Conv2d(filter_count, filter_count, 3, padding=1),
        )  # fmt: skip
        self.gate = nn.Sequential(
            nn.Linear(filter_count, filter_count // 2),
            nn.ReLU(),
            nn.Linear(filter_count // 2, filter_count),
            nn.Sigmoid(),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        branch = self.branch(x)
        gate = self.gate(branch.mean((2, 3)))[:, :, None, None]
        return functional.max_pool2d(torch.cat([branch * gate, x], 1), 2, ceil_mode=True)


class DenSE(nn.Module):
    """The reference for `noisy_sed.models.DenSE`."""

    def __init__(self, class_count: int, frame_count: int = 100, band_count: int = 96, dropout_rate: float = 0.5):
        super().__init__()
        self.input_norm = _create_batch_norm(1)
        self.stem = nn.Conv2d(1, 15, 3, padding=1)
        self.features = nn.Sequential(*(Block(size, size) for size in (16, 32, 64, 128)), *_create_norm_relu(256))
        self.logits = nn.Linear(-(-frame_count // 16) * -(-band_count // 16) * 256, class_count)
        self.dropout = nn.Dropout(dropout_rate)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.input_norm(x)
        # With one channel the layout is ambiguous, and `cat` would fall back to channels-first.
        x = torch.cat([x.permute(0, 2, 3, 1), self.stem(x).permute(0, 2, 3, 1)], 3).permute(0, 3, 1, 2)
        return self.logits(self.dropout(self.features(x).permute(0, 2, 3, 1).flatten(1)))

    def compute_l2_penalty(self) -> torch.Tensor:
        """Returns the sum of the squared weights of the regularised layers."""
        return self.logits.weight.square().sum()


class Compact(nn.Module):
    """The reference for `noisy_sed.models.Compact`."""

    def __init__(self, class_count: int, band_count: int = 96, dropout_rate: float = 0.5):
        super().__init__()
        self.stem = nn.Conv2d(1, 24, 6, stride=2, padding=2)
        self.coordinate_weights = nn.Parameter(torch.zeros(24, 1, 1))
        self.register_buffer("coordinate", torch.linspace(-1.5, 1.5, band_count // 2))
        self.features = nn.Sequential(
            *_create_norm_relu(24), nn.MaxPool2d(2),
            nn.Conv2d(24, 48, 3, padding=1), *_create_norm_relu(48), nn.MaxPool2d(2),
            nn.Conv2d(48, 96, 3, padding=1), *_create_norm_relu(96), nn.MaxPool2d(2),
            nn.Conv2d(96, 128, 3, padding=1), *_create_norm_relu(128),
        )  # fmt: skip
        self.logits = nn.Linear(256, class_count)
        self.dropout = nn.Dropout(dropout_rate)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.stem(x).add_(self.coordinate_weights * self.coordinate)
        frame_features = self.features(x).mean(3)
        return self.logits(self.dropout(torch.cat([frame_features.mean(2), frame_features.amax(2)], 1)))

    def compute_l2_penalty(self) -> float:
        """Returns 0, since no layer is regularised."""
        return 0.0


MODELS: dict[str, Any] = {"baseline": Baseline, "dense": DenSE, "compact": Compact}


def load_layers(model: nn.Module, layers: list[dict[str, np.ndarray]]) -> None:
    """Copies the Flax variables of `layers`, which are in call order, into `model`."""
    modules = [module for module in model.modules() if isinstance(module, nn.Conv2d | nn.BatchNorm2d | nn.Linear)]
    torch_names = {"scale": "weight", "kernel": "weight", "bias": "bias", "mean": "running_mean", "var": "running_var"}
    if isinstance(model, Compact):  # its stem's inputs are 3x3 blocks of 2x2 values, and 4 copies of the coordinate
        kernel = layers[0]["kernel"][0, 0]
        model.coordinate_weights.data.copy_(torch.tensor(kernel[36:].sum(0))[:, None, None])
        layers = [
            layers[0] | {"kernel": kernel[:36].reshape(3, 3, 2, 2, -1).swapaxes(1, 2).reshape(6, 6, 1, -1)},
            *layers[1:],
        ]
    for module, layer in zip(modules, layers, strict=True):
        for name, value in layer.items():
            axes = {4: (3, 2, 0, 1), 2: (1, 0), 1: (0,)}[value.ndim]
            getattr(module, torch_names[name]).data.copy_(torch.tensor(np.transpose(value, axes)))


def fold_batch_norm(model: nn.Module) -> nn.Module:
    """Returns `model` in evaluation mode, with each batch norm that follows a convolution merged into it."""
    for sequence in (module for module in model.eval().modules() if isinstance(module, nn.Sequential)):
        for index in range(len(sequence) - 1):
            layer, next_layer = sequence[index], sequence[index + 1]
            if isinstance(layer, nn.Conv2d) and isinstance(next_layer, nn.BatchNorm2d):
                sequence[index] = nn.utils.fuse_conv_bn_eval(layer, next_layer)
                sequence[index + 1] = nn.Identity()
    return model
