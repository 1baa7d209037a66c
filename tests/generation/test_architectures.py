"""Recent architectures, which have no optimized path, against transformers' own results."""

import pytest
import torch
import transformers

import promptlab as pl
from benchmarks.random_model import make_tokenizer

SHAPE = {
    "vocab_size": 400,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.3,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 1,
}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
GEMMA = {**SHAPE, "head_dim": 8, "sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA4 = {**GEMMA, "global_head_dim": 16, "vocab_size_per_layer_input": 400, "hidden_size_per_layer_input": 8}
QWEN3_5 = {
    **SHAPE,
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 8),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
}
QWEN3_5_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
CONFIGS = {
    "qwen3_5_text": QWEN3_5,
    "qwen3_5": {"text_config": QWEN3_5, "vision_config": QWEN3_5_VISION},
    "lfm2": {**SHAPE, "layer_types": ["conv", "full_attention"]},
    "granitemoehybrid": {
        **SHAPE,
        **MAMBA,
        "layer_types": ["mamba", "attention"],
        "num_local_experts": 0,
        "shared_intermediate_size": 64,
        "embedding_multiplier": 3.0,
    },
    "falcon_h1": {**SHAPE, **MAMBA, "mamba_d_ssm": 64, "embedding_multiplier": 5.0},
    "gemma4_text": GEMMA4,
    "gemma4": {"text_config": GEMMA4, "image_token_id": 397, "video_token_id": 398, "audio_token_id": 399},
    "t5gemma": {"encoder": GEMMA, "decoder": GEMMA, "vocab_size": 400},
}
AUTO_CLASSES = {"qwen3_5": transformers.AutoModelForImageTextToText, "t5gemma": transformers.AutoModelForSeq2SeqLM}
PROMPTS = ["Why?", "Tell me how bread is made.", "Name a city."]


@pytest.fixture(scope="module", params=CONFIGS)
def reference(request, tmp_path_factory):
    torch.manual_seed(0)
    directory = tmp_path_factory.mktemp(request.param)
    config = transformers.AutoConfig.for_model(request.param, **CONFIGS[request.param])
    auto_class = AUTO_CLASSES.get(request.param, transformers.AutoModelForCausalLM)
    auto_class.from_config(config).save_pretrained(directory)
    make_tokenizer(400).save_pretrained(directory)
    return auto_class.from_pretrained(directory)


@torch.no_grad()
def compute_log_probs(reference, input_ids, target_ids):
    """Return [target tokens, vocabulary], by teacher forcing with no padding and no cache."""
    if reference.config.is_encoder_decoder:
        decoder_input_ids = torch.tensor([[0, *target_ids[:-1]]])
        logits = reference(torch.tensor([input_ids]), decoder_input_ids=decoder_input_ids, use_cache=False).logits
    else:
        logits = reference(torch.tensor([input_ids + target_ids[:-1]]), use_cache=False).logits
    return logits[0, -len(target_ids) :].log_softmax(-1)


def test_greedy_texts_equal_the_references(reference):
    generator = pl.LocalGenerator(reference.name_or_path, device="cpu", max_new_tokens=5)
    expected = []
    for input_ids in generator.tokenizer(PROMPTS)["input_ids"]:
        token_ids = []
        while len(token_ids) < 5 and 1 not in token_ids:
            token_ids.append(compute_log_probs(reference, input_ids, [*token_ids, 0])[-1].argmax().item())
        expected.append(generator.tokenizer.decode(token_ids, skip_special_tokens=True).strip())
    assert any(expected)
    assert generator(PROMPTS, plain=True) == expected


def test_scores_equal_the_references(reference):
    generator = pl.LocalGenerator(reference.name_or_path, device="cpu")
    words = ["no", "science fiction"]
    prefix = "" if reference.config.is_encoder_decoder else " "
    targets = generator.tokenizer([prefix + word for word in words], add_special_tokens=False)["input_ids"]
    for input_ids, actual in zip(generator.tokenizer(PROMPTS)["input_ids"], generator.score(PROMPTS, words)):
        expected = [compute_log_probs(reference, input_ids, ids)[range(len(ids)), ids].sum().item() for ids in targets]
        assert actual == pytest.approx(expected, abs=1e-3)


def test_a_soft_prompt_is_trained_or_refused_before_training(reference, reviews):
    classifier = pl.PromptTuning(reference.name_or_path, prompt_length=2, steps=2, batch_size=2, device="cpu")
    if reference.config.model_type.startswith(("falcon_h1", "gemma4")):
        with pytest.raises(pl.PromptlabError, match="soft prompt"):
            classifier.fit(*reviews)
    else:
        assert classifier.fit(*reviews).predict_proba(PROMPTS).sum(1) == pytest.approx(1)
