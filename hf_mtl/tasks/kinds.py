"""The built-in kinds, by name."""

from .base import TaskKind
from .classification import Classification
from .multi_label import MultiLabel
from .regression import Regression
from .token_classification import TokenClassification

KINDS: dict[str, TaskKind] = {
    kind.name: kind for kind in (Classification(), MultiLabel(), Regression(), TokenClassification())
}
