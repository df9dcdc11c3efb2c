# Translation from web-crawled pairs, steered token by token by a few pairs that you have checked.
#
#   hf-mtl audit data/train.tsv --prefix 'translate English to German: ' \
#       --model_name_or_path google-t5/t5-small --output suspects.csv
#   hf-mtl train recipes/noisy_translation.yaml --data_dir data
#
# Hardware: one GPU. On a CPU, add --max_steps 30 --per_device_train_batch_size 8.
# Each file has the columns `source` and `target`. benchmarks/README.md has measurements of both commands.
model_name_or_path: google-t5/t5-small

tasks:
  - name: translation
    kind: seq2seq
    prefix: "translate English to German: "
    train: train.tsv      # the crawl
    trusted: trusted.tsv  # a few hundred good pairs; they steer, and are not trained on
    test: test.tsv        # other good pairs

noise_method: {name: masking, start: 0.8}  # only the last fifth of the steps, which each cost about three
validation_share: 0  # crawled references would favour the wrong model

output_dir: runs/noisy_translation
max_length: 128
max_steps: 2000
per_device_train_batch_size: 32
learning_rate: 3.0e-4
