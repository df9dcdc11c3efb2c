"""The models and sizes of one run of the benchmarks."""

import string
from dataclasses import dataclass
from pathlib import Path

from transformers import AutoConfig, AutoModel, BertTokenizer

from .device import ON_CPU, by_device
from .timing import Schedule


@dataclass(frozen=True)
class Settings:
    rounds: int = 1
    smoke: bool = False
    encoder: str = by_device(cpu="sentence-transformers/all-MiniLM-L6-v2", gpu="google-bert/bert-base-uncased")
    tiny_encoder: str = "google/bert_uncased_L-2_H-128_A-2"
    decoder: str = "distilbert/distilgpt2"
    encoder_decoder: str = "google-t5/t5-small"
    batch_size: int = 16
    max_length: int = 128
    bf16: bool = not ON_CPU

    def schedule(self, warmup: int, timed: int, seconds: float = Schedule.seconds) -> Schedule:
        return Schedule(1, 1) if self.smoke else Schedule(warmup, timed, seconds)

    def rows(self, count: int) -> int:
        return 8 if self.smoke else count


def smoke_settings(folder: Path, rounds: int = 1) -> Settings:
    """Tiny random models, which read letter by letter, are saved in `folder`."""
    letters = [*string.ascii_lowercase, *(f"##{letter}" for letter in string.ascii_lowercase)]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters]
    common = {"vocab_size": len(tokens), "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
    common |= {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    families = {
        "bert": {"intermediate_size": 32},
        "gpt2": {},
        "t5": {"d_kv": 8, "d_ff": 32, "num_decoder_layers": 1, "decoder_start_token_id": 0},
    }
    for family, sizes in families.items():
        AutoModel.from_config(AutoConfig.for_model(family, **common, **sizes)).save_pretrained(folder / family)
        tokenizer = BertTokenizer(vocab={token: index for index, token in enumerate(tokens)}, eos_token="[SEP]")
        tokenizer.save_pretrained(folder / family)
    bert, gpt2, t5 = (str(folder / family) for family in families)
    return Settings(rounds, True, bert, bert, gpt2, t5, batch_size=2, max_length=32)
