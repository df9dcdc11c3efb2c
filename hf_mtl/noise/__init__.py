"""Learning from labels that are partly wrong, with the help of a few trusted rows."""

from dataclasses import dataclass
from typing import Any

from ..options import choose
from .auto import Auto
from .base import Labels, ModelOutputs, NoiseContext, NoiseMethod, StageData, StageName
from .correction import Correction
from .finish import Finish, trusted_finish
from .gradient_based import Masking, Projection

__all__ = [
    "Auto",
    "Correction",
    "Finish",
    "Labels",
    "Masking",
    "ModelOutputs",
    "NoiseContext",
    "NoiseMethod",
    "Projection",
    "StageData",
    "StageName",
    "noise_method",
    "trusted_finish",
]


@dataclass
class NoNoiseMethod(NoiseMethod):
    """Trusted rows only replace the labels of the training rows that they repeat, and serve the finish."""

    name = "none"
    finishes = True


NOISE_METHODS: dict[str, type[NoiseMethod]] = {
    cls.name: cls for cls in (Auto, NoNoiseMethod, Projection, Masking, Correction)
}


def noise_method(choice: Any) -> NoiseMethod:
    """Build the noise method given as a name, a mapping or an object."""
    return choose("noise_method", choice, NoiseMethod, NOISE_METHODS)
