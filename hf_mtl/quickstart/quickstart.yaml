# Three tasks on one small encoder, in a few minutes on a CPU:  hf-mtl train quickstart
# Flags override any setting, as in:  hf-mtl train quickstart --max_steps 50
# The data and its licences are described in hf_mtl/quickstart/CREDITS.md.
model_name_or_path: sentence-transformers/all-MiniLM-L6-v2

tasks:
  - name: intent
    train: banking77/train.jsonl.gz
    validation: banking77/validation.jsonl.gz
    test: banking77/test.jsonl.gz
  - name: slots
    text: tokens
    label: tags
    train: snips/train.jsonl.gz
    validation: snips/validation.jsonl.gz
    test: snips/test.jsonl.gz
  - name: emotions
    label: labels
    train: goemotions/train.jsonl.gz
    validation: goemotions/validation.jsonl.gz
    test: goemotions/test.jsonl.gz

output_dir: runs/quickstart
max_length: 64
max_steps: 1100
per_device_train_batch_size: 16
learning_rate: 4.0e-4
# The emotions are learned soonest, so the other two tasks get most of the steps.
sampler: {name: fixed, shares: {intent: 4, slots: 5, emotions: 1}}
