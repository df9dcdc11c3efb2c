"""`hf-mtl predict` without hf_mtl: python -m benchmarks.stock_predict EXPORTS IN.csv OUT.csv BATCH_SIZE."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from transformers import pipeline

from .device import DEVICE


class StockPipelines:
    """One stock pipeline for each exported task, on texts that are sorted by their number of tokens."""

    def __init__(self, exports: Path, batch_size: int) -> None:
        self.pipelines = {
            folder.name: pipeline("text-classification", str(folder), device=DEVICE, truncation=True)
            for folder in sorted(exports.iterdir())
        }
        self.batch_size = batch_size

    def order(self, texts: Sequence[str]) -> list[int]:
        ids = next(iter(self.pipelines.values())).tokenizer(list(texts), truncation=True)["input_ids"]
        return sorted(range(len(texts)), key=lambda row: len(ids[row]))

    def __call__(self, texts: str | Sequence[str]) -> Any:
        if isinstance(texts, str):
            return {name: answer(texts)[0] for name, answer in self.pipelines.items()}
        order = self.order(texts)
        answers: list[dict[str, Any]] = [{} for _ in texts]
        for name, answer in self.pipelines.items():
            found = answer([texts[row] for row in order], batch_size=self.batch_size)
            for row, own in zip(order, found, strict=True):
                answers[row][name] = own
        return answers


def main(exports: str, source: str, output: str, batch_size: str) -> None:
    table = pd.read_csv(source, dtype=str, keep_default_na=False)
    answers = StockPipelines(Path(exports), int(batch_size))(table["text"].tolist())
    for name in answers[0]:
        table[f"{name}_prediction"] = [answer[name]["label"] for answer in answers]
        table[f"{name}_score"] = [answer[name]["score"] for answer in answers]
    table.to_csv(output, index=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
