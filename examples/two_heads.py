"""Your own module with two heads on one batch: a bank message's intent, and whether it is about a card."""

from importlib.resources import files

from datasets import load_dataset
from torch import nn
from torch.nn.functional import cross_entropy
from transformers import AutoModel, AutoTokenizer, DataCollatorWithPadding, TrainingArguments, set_seed

from hf_mtl import MultiTaskTrainer, Task

NAME = "google/bert_uncased_L-2_H-128_A-2"


class TwoHeads(nn.Module):
    def __init__(self, intents):
        super().__init__()
        self.encoder = AutoModel.from_pretrained(NAME)
        self.intent = nn.Linear(self.encoder.config.hidden_size, intents)
        self.card = nn.Linear(self.encoder.config.hidden_size, 2)

    def forward(self, input_ids, attention_mask, intent, card):
        hidden = self.encoder(input_ids, attention_mask).last_hidden_state[:, 0]
        logits = self.intent(hidden)
        intent_loss, card_loss = cross_entropy(logits, intent), cross_entropy(self.card(hidden), card)
        return {"losses": {"intent": intent_loss, "card": card_loss}, "logits": logits}


folder = files("hf_mtl") / "quickstart" / "banking77"
data = load_dataset("json", data_files={split: str(folder / f"{split}.jsonl.gz") for split in ("train", "test")})
intents = sorted(set(data["train"]["label"]))
tokenizer = AutoTokenizer.from_pretrained(NAME)
data = data.map(
    lambda row: {**tokenizer(row["text"]), "intent": intents.index(row["label"]), "card": int("card" in row["label"])},
    remove_columns="label",
)


def accuracy(output):
    return {"intent_accuracy": (output.predictions.argmax(-1) == output.label_ids[0]).mean()}


set_seed(0)
trainer = MultiTaskTrainer(
    TwoHeads(len(intents)),
    TrainingArguments(
        "runs/two-heads", learning_rate=1e-3, per_device_train_batch_size=32, label_names=["intent", "card"]
    ),
    DataCollatorWithPadding(tokenizer),
    data["train"],
    compute_metrics=accuracy,
    tasks=[Task("intent"), Task("card", role="auxiliary")],
    gradient_method="projection",
)
trainer.train()
print(trainer.evaluate(data["test"]))
