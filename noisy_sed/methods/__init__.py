"""Noisy-label methods and losses.

The functions are pure, and work under `jit`, `vmap` and `grad` in any training loop. Each `Method` subclass connects
some of them to this package's training loop.
"""

from noisy_sed.methods.augmentation import random_band_shift, random_gain
from noisy_sed.methods.base import Batch, ClipTable, EpochContext, Method
from noisy_sed.methods.losses import LOSSES, cce_loss, lq_loss, register_loss, soft_lq_loss
from noisy_sed.methods.mixing import mix, mixup
from noisy_sed.methods.pruning import clip_means, prune
from noisy_sed.methods.registry import METHODS, register_method
from noisy_sed.methods.selection import keep_mask, loss_threshold, masked_mean
from noisy_sed.methods.smoothing import grouped_eps, smooth_labels

__all__ = [
    "LOSSES",
    "METHODS",
    "Batch",
    "ClipTable",
    "EpochContext",
    "Method",
    "cce_loss",
    "clip_means",
    "grouped_eps",
    "keep_mask",
    "loss_threshold",
    "lq_loss",
    "masked_mean",
    "mix",
    "mixup",
    "prune",
    "random_band_shift",
    "random_gain",
    "register_loss",
    "register_method",
    "smooth_labels",
    "soft_lq_loss",
]
