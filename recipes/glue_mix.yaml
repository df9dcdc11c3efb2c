# Five GLUE tasks of unequal size on one encoder: sentences and pairs, classes and a score.
#
#   hf-mtl train recipes/glue_mix.yaml
#   hf-mtl train recipes/glue_mix.yaml --data_dir data    # your data/sst2/train.csv, data/cola/train.csv, ...
#
# Hardware: one GPU. On a CPU, add --model_name_or_path sentence-transformers/all-MiniLM-L6-v2 --max_steps 300.
model_name_or_path: FacebookAI/roberta-base

tasks:
  - name: sst2
    train: {dataset: nyu-mll/glue, config: sst2, split: train}
    validation: {dataset: nyu-mll/glue, config: sst2, split: validation}
  - name: cola
    train: {dataset: nyu-mll/glue, config: cola, split: train}
    validation: {dataset: nyu-mll/glue, config: cola, split: validation}
  - name: mrpc
    train: {dataset: nyu-mll/glue, config: mrpc, split: train}
    validation: {dataset: nyu-mll/glue, config: mrpc, split: validation}
  - name: rte
    train: {dataset: nyu-mll/glue, config: rte, split: train}
    validation: {dataset: nyu-mll/glue, config: rte, split: validation}
  - name: stsb
    kind: regression
    train: {dataset: nyu-mll/glue, config: stsb, split: train}
    validation: {dataset: nyu-mll/glue, config: stsb, split: validation}

sampler: temperature  # the large tasks get more steps, without drowning the small ones
loss_scaling: prior   # a squared error and a cross-entropy are on different scales

output_dir: runs/glue_mix
max_length: 128
max_steps: 4000
per_device_train_batch_size: 16
learning_rate: 2.0e-5
warmup_steps: 0.06
