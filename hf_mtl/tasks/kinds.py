"""The built-in kinds, by name."""

from .base import TaskKind
from .causal_lm import CausalLM
from .classification import Classification
from .masked_lm import MaskedLM
from .multi_label import MultiLabel
from .multiple_choice import MultipleChoice
from .question_answering import QuestionAnswering
from .regression import Regression
from .seq2seq import Seq2Seq
from .token_classification import TokenClassification

_CLASSES: tuple[type[TaskKind], ...] = (
    *(Classification, MultiLabel, Regression, TokenClassification, MultipleChoice, QuestionAnswering),
    *(MaskedLM, CausalLM, Seq2Seq),
)
KINDS: dict[str, TaskKind] = {cls.name: cls() for cls in _CLASSES}
