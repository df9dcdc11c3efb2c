"""The model's view of every unit. It lies in a temporary file, so that memory does not limit the data's size."""

import math
import tempfile

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from .base import ModelOutputs

CHUNK = 4096


def on_disk(*shape: int) -> Tensor:
    """Zeros in a mapped file, which disappears with the tensor."""
    with tempfile.TemporaryFile() as file:
        return torch.from_numpy(np.memmap(file, np.float32, "w+", shape=shape))


def unit_features(outputs: ModelOutputs) -> Tensor:
    """One centred vector of length 1 for each unit."""
    assert outputs.features is not None
    units, views, width = outputs.features.shape
    mean, found = outputs.features.mean(0), on_disk(units, views * width)
    for source, target in zip(outputs.features.split(CHUNK), found.split(CHUNK), strict=True):
        target.copy_(functional.normalize(source - mean, dim=2).flatten(1) / math.sqrt(views))
    return found


def left_out_ridge(features: Tensor, targets: Tensor, fitted: Tensor) -> Tensor:
    """Ridge predictions for all units, about the mean target. A `fitted` unit's comes from the others alone."""
    centred = torch.zeros(len(features), targets.shape[1])
    centred[fitted] = targets - targets.mean(0)
    gram = torch.eye(features.shape[1]) + sum(features[chunk].T @ features[chunk] for chunk in fitted.split(CHUNK))
    inverse = torch.linalg.inv(gram)
    predictions = features @ (inverse @ (features.T @ centred))
    for chunk in fitted.split(CHUNK):
        leverage = (features[chunk] @ inverse * features[chunk]).sum(1, keepdim=True)
        predictions[chunk] = (predictions[chunk] - leverage * centred[chunk]) / (1 - leverage)
    return predictions
