# One LoRA adapter for chats and instructions, with the loss on the answers alone. Needs peft.
#
#   hf-mtl train recipes/lora_instructions.yaml
#   hf-mtl train recipes/lora_instructions.yaml --data_dir data    # your data/chat/train.jsonl, data/instructions/train.csv
#
# Hardware: one GPU; add --bf16 if it has that. On a CPU, add --max_steps 20 --max_length 128 --per_device_train_batch_size 2.
# To mask the tokens of a doubtful source, give its task `trusted:` rows.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct

tasks:
  - name: chat  # `messages`: a list of {role, content}
    train: {dataset: HuggingFaceTB/smoltalk, config: everyday-conversations, split: train}
    validation: {dataset: HuggingFaceTB/smoltalk, config: everyday-conversations, split: test}
  - name: instructions  # `instruction` and `response`, or `prompt` and `completion`
    train: {dataset: databricks/databricks-dolly-15k, split: train}

peft_config: {r: 16, lora_alpha: 32, target_modules: all-linear}

output_dir: runs/lora_instructions
max_length: 512
max_steps: 1000
per_device_train_batch_size: 4
per_device_eval_batch_size: 4
learning_rate: 3.0e-4
warmup_steps: 0.05
