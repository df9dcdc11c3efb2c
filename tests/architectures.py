"""A tiny random model of any text architecture that transformers ships."""

import dataclasses
import re

import torch
from tokenizers import Tokenizer, processors
from transformers import CONFIG_MAPPING, AutoModel, PreTrainedTokenizerFast

from tests import toys

# The first pattern that a whole-number setting matches gives its value.
_SIZES = {
    "vocab_size.*|.*_vocab_size(?<!type_vocab_size)": len(toys.VOCABULARY),
    "hidden_size|d_model|n_embd|dim|emb_dim|embed_dim|(input_|output_)?embedding_(size|dim)|word_embed_proj_dim": 32,
    "(pooler|attention|cross_attention)_hidden_size|lru_width|true_hidden_size|intra_bottleneck_size": 32,
    ".*(intermediate_size.*|ffn_dim|ffn_hidden_size|feed_forward_size)|d_ff|dff|d_inner|n_inner|hidden_dim": 40,
    "(num_hidden_|num_|n_|(num_)?(en|de)coder_)layers|n_layer|num_blocks": 2,
    "(num_|n_|(en|de)coder_|swa_num_)(attention_|key_value_|kv_|global_key_value_)?heads|n_head": 2,
    "(global_|swa_|swa_v_|v_|qk_|attention_)?head_(dim|size)|d_kv|d_head|kv_channels|(q|kv|o)_lora_rank": 16,
    "qk_(no|ro)pe_head_dim|rotary_dim|state_size|mamba_d_state|(mamba_)?chunk_size": 8,
    "(num|n|moe_num)(_local|_routed)?_experts|linear_num_(key|value)_heads": 4,
    "num_experts_per_tok|moe_topk|moe_k|top_k_experts": 2,
    "n_group|topk_group|n_groups|mamba_n_groups|first_k_dense_replace|num_dense_layers": 1,
    "sliding_window|local_attention|window_size|attention_window|attention_chunk_size|local_radius|block_size": 4,
    "linear_(key|value)_head_dim|index_head_dim|hidden_size_per_layer_input": 16,
    "max_position_embeddings|n_positions|max_seq_len": 128,
    "entity_vocab_size|entity_emb_size": 8,
}
_IDS = {"bos_token_id": 2, "cls_token_id": 2, "eos_token_id": 3, "sep_token_id": 3, "decoder_start_token_id": 3}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16}
_SETTINGS = {
    "bamba": {**_MAMBA, "attn_layer_indices": [1]},
    "codegen": {"n_head": 4, "rotary_dim": 4},
    "falcon_h1": {**_MAMBA, "mamba_d_ssm": 64},
    "funnel": {"block_sizes": [1, 1], "architectures": ["FunnelModel"]},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {**_MAMBA, "layer_types": ["mamba", "attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "mamba2": {"num_heads": 4},
    "modernbert:mean": {"classifier_pooling": "mean"},
    "qwen3:bidirectional": {"is_causal": False},
    "qwen3_next": {"layer_types": ["linear_attention", "full_attention"]},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "lsh"]},
    **{name: {"decoder_start_token_id": 0} for name in ("t5", "longt5", "switch_transformers")},
    "xmod": {"default_language": "en_XX"},
}


def _settings(default):
    """What to give the config's class to make it tiny. Lists with an entry for each layer are left to follow."""
    settings = {}
    for field in dataclasses.fields(default):
        name, value = field.name, vars(default).get(field.name)
        if name in default.sub_configs and value is not None:
            settings[name] = {**_settings(value), "model_type": value.model_type}
        elif name in _IDS or name == "pad_token_id":
            settings[name] = _IDS.get(name, 1)  # not the tokenizer's padding
        elif re.search("drop|jitter|noise", name) and type(value) in (int, float):
            settings[name] = type(value)(0)
        elif type(value) is int and value > 0:
            settings |= next(({name: size} for names, size in _SIZES.items() if re.fullmatch(names, name)), {})
    return settings


def config(model_type, **options):
    """A colon in `model_type` is followed by the name of a variant."""
    cls = CONFIG_MAPPING[model_type.partition(":")[0]]
    return cls(**_settings(cls()) | _SETTINGS.get(model_type, {}) | options)


def backbone(model_type, **options):
    torch.manual_seed(0)
    return AutoModel.from_config(config(model_type, **options))


def tokenizer(config):
    """The toys' words. Pairs have three separators, as Longformer demands, and token types if the model has two."""
    words = Tokenizer.from_str(toys.tokenizer().backend_tokenizer.to_str())
    words.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", "[CLS] $A [SEP] [SEP] $B:1 [SEP]:1", [("[CLS]", 2), ("[SEP]", 3)]
    )
    names = {"pad": "[PAD]", "unk": "[UNK]", "cls": "[CLS]", "sep": "[SEP]", "eos": "[SEP]", "mask": "[MASK]"}
    made = PreTrainedTokenizerFast(tokenizer_object=words, **{f"{name}_token": token for name, token in names.items()})
    if getattr(config, "type_vocab_size", None) == 2:
        made.model_input_names = ["input_ids", "token_type_ids", "attention_mask"]
    made.padding_side = "left"
    return made
