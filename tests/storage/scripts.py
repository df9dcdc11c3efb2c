"""Trainers of each sort that saves a model."""

from transformers import AutoModelForSequenceClassification

from hf_mtl import MultiTaskTrainer
from tests import toys


def trainer(folder, base, *, stock=False, lora=False, tokenizer=True, **settings):
    adapter = {"r": 2} if lora else None
    if not stock:
        given = {"peft_config": adapter, "eval_dataset": toys.sentences(6)}
        return toys.trainer(folder, toys.four_tasks()[:1], model=str(base), given=given, **{"max_steps": 1, **settings})
    words = toys.tokenizer()
    rows = [
        {**words(row["text"], padding="max_length", max_length=48), "labels": toys.MOODS.index(row["mood"])}
        for row in toys.sentences(8)
    ]
    model = AutoModelForSequenceClassification.from_pretrained(base, num_labels=3)
    args = toys.arguments(folder, **{"max_steps": 1, **settings})
    return MultiTaskTrainer(model, args, None, rows, rows, words if tokenizer else None, peft_config=adapter)


def finish(trainer):
    trainer.train()
    trainer.save_model()
    trainer.save_state()
    trainer.save_metrics("eval", trainer.evaluate())
    return trainer
