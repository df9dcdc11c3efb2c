"""Tiny tokenizers that split and mark words as BERT's, RoBERTa's and SentencePiece's do."""

import string

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from tests import toys

FAMILIES = ("wordpiece", "byte_bpe", "unigram")
_SPECIAL = {"pad_token": "[PAD]", "unk_token": "[UNK]", "cls_token": "[CLS]", "sep_token": "[SEP]"}
_WHOLE_WORDS = [*toys.ANIMALS[:3], *toys.FILLER[:-1], *toys.MOODS, *"qz"]  # other words begin with a bare marker


def build(family):
    steps = []
    if family == "wordpiece":
        made = Tokenizer(models.WordPiece({token: i for i, token in enumerate(toys.VOCABULARY)}, unk_token="[UNK]"))
        made.normalizer, made.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
        made.decoder = decoders.WordPiece()
    elif family == "byte_bpe":
        made = Tokenizer(models.BPE())
        made.pre_tokenizer, made.decoder = pre_tokenizers.ByteLevel(add_prefix_space=True), decoders.ByteLevel()
        options = {"special_tokens": list(_SPECIAL.values()), "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
        made.train_from_iterator(_WHOLE_WORDS, trainers.BpeTrainer(vocab_size=400, show_progress=False, **options))
        steps.append(processors.ByteLevel(trim_offsets=True))
    else:
        pieces = [*_SPECIAL.values(), "▁", *(f"▁{word}" for word in _WHOLE_WORDS), *string.ascii_lowercase, "'", "-"]
        made = Tokenizer(models.Unigram([(piece, -1.0) for piece in dict.fromkeys(pieces)], unk_id=1))
        made.normalizer = normalizers.Sequence([normalizers.Nmt(), normalizers.NFKC()])
        made.pre_tokenizer, made.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    frame = processors.TemplateProcessing("[CLS] $A [SEP]", "[CLS] $A [SEP] $B [SEP]", [("[CLS]", 2), ("[SEP]", 3)])
    made.post_processor = processors.Sequence([*steps, frame])
    return PreTrainedTokenizerFast(tokenizer_object=made, **_SPECIAL)


def save_model(family, folder):
    tokenizer = build(family)
    toys.backbone(vocab_size=len(tokenizer)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
