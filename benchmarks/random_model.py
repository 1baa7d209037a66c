"""Small models with random weights and their own tokenizers, for the tests and `tenfold.py`."""

from functools import cache
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedModel

from promptlab.data.sources import load_bundled

CHAT_TEMPLATE = (
    "<s>system\nYou are a helpful assistant with random weights, so do not expect much.</s>\n"
    "{% for m in messages %}{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant\n{% endif %}"
)


@cache
def make_tokenizer(vocab_size: int) -> transformers.PreTrainedTokenizerFast:
    """Train a byte-level BPE tokenizer. Like many real ones, it adds a BOS token and pads with its EOS token."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    texts = [*load_bundled("instructions")["instruction"], *load_bundled("document_questions")["passage"]]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    options = {"special_tokens": ["<s>", "</s>"], "initial_alphabet": alphabet, "show_progress": False}
    backend.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=vocab_size, **options))
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="</s>", chat_template=CHAT_TEMPLATE
    )


def write_model(directory: Path, kind: str, vocab_size: int, **shape: Any) -> PreTrainedModel:
    """Write a causal language model whose `model_type` is `kind`. `shape` holds config values."""
    torch.manual_seed(0)
    ids = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(kind, vocab_size=vocab_size, **ids, **shape)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(directory)
    make_tokenizer(vocab_size).save_pretrained(directory)
    return model


def write_masked_model(directory: Path, kind: str, vocab_size: int, **shape: Any) -> PreTrainedModel:
    """Write a masked language model, whose tokenizer has a mask token and appends an EOS token."""
    torch.manual_seed(0)
    backend = Tokenizer.from_str(make_tokenizer(vocab_size - 2).backend_tokenizer.to_str())
    backend.add_special_tokens(["<mask>", "<pad>"])
    backend.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", pair="<s> $A </s> $B:1 </s>:1", special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    names = {"cls_token": "<s>", "sep_token": "</s>", "eos_token": "</s>", "mask_token": "<mask>", "pad_token": "<pad>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **names).save_pretrained(directory)
    config = transformers.AutoConfig.for_model(kind, vocab_size=vocab_size, pad_token_id=1, **shape)
    model = transformers.AutoModelForMaskedLM.from_config(config)
    model.save_pretrained(directory)
    return model


def write_seq2seq_model(
    directory: Path, kind: str, vocab_size: int, sentinels: int = 1, **shape: Any
) -> PreTrainedModel:
    """Write a T5 or BART model. Both tokenizers append an EOS token, and BART's also prepends a BOS token."""
    torch.manual_seed(0)
    backend = Tokenizer.from_str(make_tokenizer(vocab_size - sentinels - 1).backend_tokenizer.to_str())
    backend.add_special_tokens([*(f"<extra_id_{i}>" for i in range(sentinels)), "<pad>"])
    layout = "<s> $A </s>" if kind == "bart" else "$A </s>"
    backend.post_processor = processors.TemplateProcessing(single=layout, special_tokens=[("<s>", 0), ("</s>", 1)])
    names = {"eos_token": "</s>", "pad_token": "<pad>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **names).save_pretrained(directory)
    pad = backend.token_to_id("<pad>")
    ids = {"eos_token_id": 1, "pad_token_id": pad, "decoder_start_token_id": 1 if kind == "bart" else pad}
    config = transformers.AutoConfig.for_model(kind, vocab_size=vocab_size, **ids, **shape)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config)
    model.save_pretrained(directory)
    return model
