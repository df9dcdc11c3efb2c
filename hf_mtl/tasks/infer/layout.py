"""Recognise the kinds that have a usual layout of columns, and choose their columns."""

from dataclasses import replace

lazy from datasets import Dataset

from ..base import Task
from ..chats import CHAT_COLUMNS
from ..columns import column_key
from ..kinds.sequence import SequenceKind
from .columns import infer_label, infer_text, is_prose

_CHOICES = ("choices", "options", "endings")
_PROMPTS: dict[str, tuple[str, ...]] = {"prompt": ("completion", "response"), "instruction": ("output", "response")}
_SOURCES = {"source": ("target",), "src": ("tgt",), "document": ("summary",), "article": ("highlights", "summary")}


def infer_layout(task: Task, dataset: Dataset) -> Task | None:
    """The task with its kind and columns settled, or None if it is of a kind that labels rows or words."""
    columns = {column_key(name): name for name in dataset.column_names}

    def named(*names: str) -> str | None:
        return next((columns[name] for name in names if name in columns), None)

    def paired(usual: dict[str, tuple[str, ...]]) -> tuple[str, str] | None:
        pairs = ((columns[first], named(*seconds)) for first, seconds in usual.items() if first in columns)
        return next(((first, second) for first, second in pairs if second and task.label in (None, second)), None)

    kind = task.kind and task.spec.name
    if kind is None:
        if named(*_CHOICES) and task.text_pair in (None, named(*_CHOICES)):
            kind = "multiple_choice"
        elif named("question") and named("context") and named("answers") and task.label in (None, named("answers")):
            kind = "question_answering"
        elif not named("label", "labels") and (paired(_PROMPTS) or (named(*CHAT_COLUMNS) and not task.label)):
            kind = "causal_lm"
        elif not named("label", "labels") and (pair := paired(_SOURCES)) and is_prose(dataset, pair[1]):
            kind = "seq2seq"
    task = replace(task, kind=task.kind or kind)
    if kind is None or not isinstance(task.spec, SequenceKind):
        return None

    if task.spec.reads == "sequences":
        task.text_pair = task.text_pair or named(*_CHOICES)
        task.text = task.text or named("text", "premise", "context", "question") or infer_text(task, dataset, False)
        task.question = task.question or (named("question") if named("question") != task.text else None)
        task.label = task.label or named("answer") or infer_label(task, dataset, False)
    elif task.spec.reads == "tokens":
        task.text, task.text_pair = task.text or named("question"), task.text_pair or named("context", "passage")
        task.label = task.label or named("answers", "answer")
    elif not task.spec.masks_tokens and not task.text and (pair := paired(_PROMPTS | _SOURCES)):
        task.text, task.label = pair
    else:
        task.text = task.text or named(*CHAT_COLUMNS) or infer_text(task, dataset, False)
        if task.spec.masks_tokens:
            task.label = task.text
        elif task.label is None:
            answer = named(*(_PROMPTS | _SOURCES).get(column_key(task.text), ()))
            task.label = answer or (infer_label(task, dataset, False) if task.spec.has_target_sequence else task.text)
    answers_prompts = task.spec.language_model and task.label != task.text
    if answers_prompts and task.text_pair is None and column_key(task.text or "") == "instruction":
        further = named("input", "context")
        task.text_pair = None if further == task.label else further
    for key in ("text", "label") if task.spec.language_model else ("text", "text_pair", "label"):
        if not getattr(task, key):
            raise task.error(f"found no {key} column for {kind} among {dataset.column_names}. Set `{key}`.")
    return task
