"""A stock classifier whose `compute_loss` adds a contrastive auxiliary, which pulls texts of one class together."""

from importlib.resources import files

import torch
from datasets import load_dataset
from torch.nn.functional import normalize
from transformers import AutoModelForSequenceClassification, AutoTokenizer, TrainingArguments, set_seed

from hf_mtl import MultiTaskTrainer, Task

NAME = "google/bert_uncased_L-2_H-128_A-2"


def supervised_contrastive(features, labels, temperature=0.1):
    itself = torch.eye(len(labels), dtype=torch.bool, device=labels.device)
    similarities = (normalize(features) @ normalize(features).T / temperature).masked_fill(itself, -1e4)
    positive = (labels[:, None] == labels) & ~itself
    return -similarities.log_softmax(1)[positive].sum() / positive.sum().clamp(min=1)


class ContrastiveTrainer(MultiTaskTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs, output_hidden_states=True)
        contrastive = supervised_contrastive(outputs.hidden_states[-1][:, 0], inputs["labels"])
        losses = {"losses": {"intent": outputs.loss, "contrastive": contrastive}}
        return (losses, {"logits": outputs.logits}) if return_outputs else losses


folder = files("hf_mtl") / "quickstart" / "banking77"
data = load_dataset("json", data_files={split: str(folder / f"{split}.jsonl.gz") for split in ("train", "test")})
intents = sorted(set(data["train"]["label"]))
tokenizer = AutoTokenizer.from_pretrained(NAME)
data = data.map(lambda row: {**tokenizer(row["text"]), "labels": intents.index(row["label"])}, remove_columns="label")


def accuracy(output):
    return {"intent_accuracy": (output.predictions.argmax(-1) == output.label_ids).mean()}


set_seed(0)
trainer = ContrastiveTrainer(
    AutoModelForSequenceClassification.from_pretrained(NAME, id2label=dict(enumerate(intents))),
    TrainingArguments("runs/contrastive", learning_rate=1e-3, per_device_train_batch_size=32),
    train_dataset=data["train"],
    processing_class=tokenizer,
    compute_metrics=accuracy,
    tasks=[Task("intent"), Task("contrastive", role="auxiliary")],
    gradient_method="metabalance",
)
trainer.train()
print(trainer.evaluate(data["test"]))
