"""Made-up rows in the usual columns of the kinds that have such, and tiny checkpoints that serve them."""

import pandas as pd
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoModelForSeq2SeqLM, set_seed

from tests import toys


def _answer(row):
    return {"text": [row["mood"]], "answer_start": [row["text"].index(row["mood"])]}


def _chat(row):
    return [{"role": "user", "content": row["other"]}, {"role": "assistant", "content": row["text"]}]


# For each: the kind, a backbone, and a row made from a toy sentence.
LAYOUTS = {
    "choices": (
        "multiple_choice",
        "bert",
        lambda row: {"text": row["text"], "choices": toys.MOODS, "label": toys.MOODS.index(row["mood"])},
    ),
    "answers": (
        "question_answering",
        "bert",
        lambda row: {"question": row["other"], "context": row["text"], "answers": _answer(row)},
    ),
    "pairs": ("seq2seq", "t5", lambda row: {"source": row["other"], "target": f"{row['text']} a cat runs"}),
    "chat": ("causal_lm", "gpt2", lambda row: {"messages": _chat(row)}),
    "instructions": (
        "causal_lm",
        "gpt2",
        lambda row: {"instruction": row["other"], "input": "cat" * (row["mood"] == "good"), "output": row["text"]},
    ),
}


def rows(layout, count=24, seed=0):
    return [LAYOUTS[layout][2](row) for row in toys.sentences(count, seed)]


def write(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    frame = pd.DataFrame(records)
    frame.to_csv(path, index=False) if path.suffix == ".csv" else frame.to_json(path, orient="records", lines=True)
    return path


def checkpoint(folder, family):
    set_seed(0)
    auto = {"bert": AutoModelForMaskedLM, "t5": AutoModelForSeq2SeqLM}.get(family, AutoModelForCausalLM)
    auto.from_config(toys.config(family)).save_pretrained(folder / family)
    words = toys.tokenizer()
    words.eos_token = "[SEP]"
    words.save_pretrained(folder / family)
    return folder / family
