"""Learning from labels that are partly wrong, with the help of a few trusted rows."""

from typing import Any

from ..options import choose
from .auto import Auto
from .base import Labels, ModelOutputs, NoiseContext, NoiseMethod, NoNoiseMethod, StageData, StageName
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


NOISE_METHODS: dict[str, type[NoiseMethod]] = {
    cls.name: cls for cls in (Auto, NoNoiseMethod, Projection, Masking, Correction)
}


def noise_method(choice: Any) -> NoiseMethod:
    """Build the noise method given as a name, a mapping or an object."""
    return choose("noise_method", choice, NoiseMethod, NOISE_METHODS)
