# An utterance's intent and its slots, from one encoder pass.
#
#   hf-mtl train recipes/intent_and_slots.yaml --data_dir data
#
# Hardware: a CPU is enough.
# Each row of data/train.jsonl has `tokens`, their `tags`, and the intent as `label`.
model_name_or_path: sentence-transformers/all-MiniLM-L6-v2

tasks:
  - {name: intent, text: tokens, label: label, train: train.jsonl, test: test.jsonl}
  - {name: slots, text: tokens, label: tags, train: train.jsonl, test: test.jsonl}

output_dir: runs/intent_and_slots
max_length: 64
max_steps: 800
per_device_train_batch_size: 32
learning_rate: 3.0e-4
warmup_steps: 0.06
