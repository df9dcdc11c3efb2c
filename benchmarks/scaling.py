"""How checking, tokenising and predicting grow with the number of rows.

    python benchmarks/scaling.py [--rows 100000 1000000]

Each measurement is a fresh process on one thread. Times are CPU seconds, less those of the same job on 1,000 rows,
which are nearly all imports. The model is tiny and random, so that the handling of data is what counts.
"""

import argparse
import csv
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

BASE_ROWS = 1_000
WORDS = [f"w{number}" for number in range(2_000)]
ONE_THREAD = {"OMP_NUM_THREADS": "1", "RAYON_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}

MAKE_MODEL = """
import sys
from transformers import BertConfig, BertModel, BertTokenizer
tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sys.argv[1:]]
BertTokenizer(vocab={token: index for index, token in enumerate(tokens)}).save_pretrained("base")
sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
BertModel(BertConfig(vocab_size=len(tokens), **sizes)).save_pretrained("base")
"""
READ_AND_TOKENISE = """
import sys
from hf_mtl import MultiTaskModel
from hf_mtl.data.reading import read_table
from hf_mtl.batching.tokenizing import tokenize
model = MultiTaskModel.from_pretrained("run")
tokenize(read_table(sys.argv[1]), model.tasks, model.tokenizer)
"""


def write_rows(path: Path, rows: int) -> None:
    rng = random.Random(0)
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "text", "label"])
        for row in range(rows):
            writer.writerow([row, " ".join(rng.choices(WORDS, k=rng.randint(4, 20))), rng.choice("abcd")])


def measure(folder: Path, *words: str) -> tuple[float, float]:
    """The CPU seconds and peak resident megabytes of one Python process."""
    with tempfile.TemporaryFile() as log:
        command = [sys.executable, *words]
        process = subprocess.Popen(command, cwd=folder, env=os.environ | ONE_THREAD, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            sys.exit(log.read().decode())
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    sizes = parser.parse_args().rows
    program, model = ["-m", "hf_mtl"], ["--model_name_or_path", "base", "--use_cpu=true"]
    jobs = {
        "check": [*program, "check", *model],
        "read and tokenise": ["-c", READ_AND_TOKENISE],
        "predict": [*program, "predict", "--overwrite", "--device", "cpu", "--output", "answers.csv", "run"],
    }
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for rows in (BASE_ROWS, *sizes):
            write_rows(folder / f"{rows}.csv", rows)
        measure(folder, "-c", MAKE_MODEL, *WORDS)
        measure(folder, *program, "train", f"{BASE_ROWS}.csv", *model, "--max_steps", "1", "--output_dir", "run")
        print("| job | rows | CPU seconds | µs a row | peak MB |\n|---|--:|--:|--:|--:|")
        for name, words in jobs.items():
            start_up, memory = measure(folder, *words, f"{BASE_ROWS}.csv")
            print(f"| {name} | start-up | {start_up:.1f} | | {memory:,.0f} |", flush=True)
            for rows in sizes:
                seconds, memory = measure(folder, *words, f"{rows}.csv")
                each = 1e6 * (seconds - start_up) / (rows - BASE_ROWS)
                print(f"| {name} | {rows:,} | {seconds - start_up:.1f} | {each:.0f} | {memory:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
