# One small task that matters, helped by related ones, which fade out before the end.
#
#   hf-mtl train recipes/small_primary.yaml
#   hf-mtl compare recipes/small_primary.yaml                  # do the auxiliaries help?
#   hf-mtl train recipes/small_primary.yaml --data_dir data    # your data/rte/train.csv, data/nli/train.csv, ...
#
# Hardware: one GPU. On a CPU, add --model_name_or_path sentence-transformers/all-MiniLM-L6-v2 --max_steps 150.
model_name_or_path: FacebookAI/roberta-base

tasks:
  - name: rte
    train: {dataset: nyu-mll/glue, config: rte, split: train}
    validation: {dataset: nyu-mll/glue, config: rte, split: validation}
  - name: nli
    role: auxiliary
    train: {dataset: nyu-mll/glue, config: mnli, split: train}
    validation: {dataset: nyu-mll/glue, config: mnli, split: validation_matched}
  - name: mrpc
    role: auxiliary
    train: {dataset: nyu-mll/glue, config: mrpc, split: train}
    validation: {dataset: nyu-mll/glue, config: mrpc, split: validation}

gradient_method: {name: metabalance, until: 0.7}

output_dir: runs/small_primary
max_length: 128
max_steps: 1000
per_device_train_batch_size: 16
learning_rate: 2.0e-5
warmup_steps: 0.06
