# One LoRA adapter for Dolly's eight kinds of instructions and for chats that call tools, with a loss for each. Needs peft.
#
#   hf-mtl train recipes/chat_mix.yaml                    # with your chats in recipes/data/tools/train.jsonl
#   hf-mtl train recipes/chat_mix.yaml --data_dir data    # your data/open_qa/train.jsonl, …, data/tools/train.jsonl
#
# Hardware: one GPU; add --bf16 if it has that. On a CPU, add --max_steps 20 --max_length 128 --per_device_train_batch_size 2.
# SmolLM2's chat template leaves out `tools` and `tool_calls`, so write them into the messages' text, as
# benchmarks/chat_mix.py does for Glaive's chats.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct

tasks:
  - name: brainstorming
    train: {dataset: databricks/databricks-dolly-15k, split: train, where: {category: brainstorming}}
  - name: classification
    train: {dataset: databricks/databricks-dolly-15k, split: train, where: {category: classification}}
  - name: closed_qa
    train: {dataset: databricks/databricks-dolly-15k, split: train, where: {category: closed_qa}}
  - name: creative_writing
    train: {dataset: databricks/databricks-dolly-15k, split: train, where: {category: creative_writing}}
  - name: general_qa
    train: {dataset: databricks/databricks-dolly-15k, split: train, where: {category: general_qa}}
  - name: information_extraction
    train: {dataset: databricks/databricks-dolly-15k, split: train, where: {category: information_extraction}}
  - name: open_qa
    train: {dataset: databricks/databricks-dolly-15k, split: train, where: {category: open_qa}}
  - name: summarization
    train: {dataset: databricks/databricks-dolly-15k, split: train, where: {category: summarization}}
  - name: tools  # `messages`: a list of {role, content}
    train: data/tools/train.jsonl

peft_config: {r: 16, lora_alpha: 32, target_modules: all-linear}
sampler: {name: proportional, draws: 2}

output_dir: runs/chat_mix
max_length: 1024
max_steps: 1000
per_device_train_batch_size: 4
per_device_eval_batch_size: 4
learning_rate: 3.0e-4
warmup_steps: 0.05
