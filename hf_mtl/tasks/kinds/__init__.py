"""The built-in kinds, one file each. `categorical`, `sequence` and `language` hold their base classes."""

from ..base import KINDS
from .causal_lm import CausalLM
from .classification import Classification
from .masked_lm import MaskedLM
from .multi_label import MultiLabel
from .multiple_choice import MultipleChoice
from .question_answering import QuestionAnswering
from .regression import Regression
from .seq2seq import Seq2Seq
from .token_classification import TokenClassification

KINDS.update(
    (kind.name, kind())
    for kind in (
        *(Classification, MultiLabel, Regression, TokenClassification, MultipleChoice, QuestionAnswering),
        *(MaskedLM, CausalLM, Seq2Seq),
    )
)
