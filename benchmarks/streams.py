"""Peak memory of training on a stream of generated rows, by how many of them are read.

    python -m benchmarks.streams [--rows 50000 5000000]

Each run is a fresh process that trains a tiny random BERT on a stream of that length until it has read every row.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

from datasets import IterableDataset
from transformers import BertConfig, BertModel, BertTokenizer

from hf_mtl import MultiTaskConfig, MultiTaskTrainer

from .measuring import peak_bytes
from .scaling import ONE_THREAD, WORDS

BATCH_ROWS = 1000


def train(rows: int) -> None:
    read = 0

    def generate() -> Iterator[dict[str, str]]:
        nonlocal read
        rng = random.Random(0)
        for read in range(1, rows + 1):  # noqa: B007
            yield {"text": " ".join(rng.choices(WORDS, k=rng.randint(2, 6))), "label": rng.choice("abcd")}

    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    tokenizer = BertTokenizer(vocab={token: index for index, token in enumerate(tokens)})
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    model = BertModel(BertConfig(vocab_size=len(tokens), **sizes))
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"disable_tqdm": True, "logging_strategy": "no", "use_cpu": True}
        args = MultiTaskConfig(folder, max_steps=rows // BATCH_ROWS, per_device_train_batch_size=BATCH_ROWS, **quiet)
        start = time.process_time()
        MultiTaskTrainer(model, args, None, IterableDataset.from_generator(generate), None, tokenizer).train()
    print(f"| {rows:,} | {read:,} | {time.process_time() - start:.0f} | {peak_bytes() / 2**20:,.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[50_000, 5_000_000])
    print("| rows in the stream | rows read | CPU seconds | peak MB |\n|--:|--:|--:|--:|", flush=True)
    for rows in parser.parse_args().rows:
        command = [sys.executable, "-c", f"from benchmarks.streams import train; train({rows})"]
        done = subprocess.run(command, env=os.environ | ONE_THREAD, check=True, stdout=subprocess.PIPE, text=True)
        print(done.stdout.splitlines()[-1], flush=True)


if __name__ == "__main__":
    main()
