# Many cheap labels and about a hundred checked rows. Copy this file next to your data, and change the three paths.
#
#   hf-mtl audit crowd.csv --output suspects.csv     # which rows to check
#   hf-mtl train noisy_labels.yaml
#
# Hardware: a CPU, for a few thousand short rows.
# docs/noisy-labels.md says how many rows to check, and which.
model_name_or_path: sentence-transformers/all-MiniLM-L6-v2

tasks:
  - name: topic
    train: crowd.csv      # labels that are partly wrong
    trusted: checked.csv  # the same columns with right labels; the rows may repeat training rows
    test: test.csv        # right labels too, on other texts

noise_method: auto
trusted_holdout: 0  # without a test file, 0.3 scores on that share of the trusted rows
validation_share: 0  # noisy validation labels would favour the wrong model

output_dir: runs/noisy_labels
max_length: 64
max_steps: 300
per_device_train_batch_size: 32
learning_rate: 1.0e-4
