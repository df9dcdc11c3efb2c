"""What contenders' processes are forked from: every import is done, and no tensor operation has started a thread."""

import gc
import logging
from importlib import import_module

import datasets
import transformers

import hf_mtl

import_module(f"{__package__}.__main__")
for _name in hf_mtl.__all__:
    getattr(hf_mtl, _name)
for _name in ("BertModel", "BertTokenizer", "GPT2Model", "GPT2Tokenizer", "T5Model", "T5Tokenizer"):
    getattr(transformers, _name)

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
datasets.disable_progress_bars()
logging.getLogger("hf_mtl").setLevel(logging.WARNING)  # a fall back to the slower path is a warning
gc.freeze()  # or each process's first collection would copy the pages of all these modules
