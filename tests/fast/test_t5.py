import shutil

import pytest
import torch
import transformers

from promptlab.core.batching import collate_sequences
from promptlab.fast import t5
from promptlab.models.seq2seq import Seq2SeqLM

pytestmark = pytest.mark.usefixtures("shape_mode")

INPUT_IDS, ATTENTION_MASK = collate_sequences([[7, 8, 9, 10, 11, 12, 1], [20, 1], [30, 31, 32, 1]]).values()
DECODER_INPUT_IDS = torch.tensor([[0, 5, 6], [0, 9, 1]]).repeat(3, 1)
VARIANTS = {
    "T5": ("t5", {}),
    "T5 1.1": ("t5", {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    "mT5": ("mt5", {"num_decoder_layers": 2}),
}


@pytest.fixture
def load_models(tiny, tmp_path):
    """load_models(variant) returns the wrapper and transformers' own model, with the same weights."""

    def load(variant="T5 1.1"):
        torch.manual_seed(0)
        model_type, options = VARIANTS[variant]
        shape = {"vocab_size": 50, "d_model": 32, "d_kv": 6, "d_ff": 64, "num_layers": 2, "num_heads": 4}
        config = transformers.AutoConfig.for_model(model_type, decoder_start_token_id=0, **shape, **options)
        shutil.copytree(tiny("t5"), tmp_path / "model")
        transformers.AutoModelForSeq2SeqLM.from_config(config).save_pretrained(tmp_path / "model")
        model = Seq2SeqLM(tmp_path / "model", "cpu")
        assert model.is_optimized
        return model, transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "model")

    return load


def compute_logits(model, decoder_input_ids=DECODER_INPUT_IDS):
    if isinstance(model, Seq2SeqLM):
        return model.compute_logits(model(model.encode(INPUT_IDS, ATTENTION_MASK), decoder_input_ids))
    input_ids, attention_mask = (tensor.repeat_interleave(2, 0) for tensor in (INPUT_IDS, ATTENTION_MASK))
    return model(input_ids, attention_mask, decoder_input_ids=decoder_input_ids).logits


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("repeat_count", [1, 7], ids=["unprojected", "projected"])
def test_logits_and_every_gradient_equal_the_reference(load_models, variant, repeat_count):
    model, reference = load_models(variant)
    results = []
    for module, parameters in [(model, model.model.named_parameters()), (reference, reference.named_parameters())]:
        logits = compute_logits(module.requires_grad_(), DECODER_INPUT_IDS.repeat(1, repeat_count))
        logits.log_softmax(2)[..., 3].sum(0).mean().backward()
        results.append([logits, {name: parameter.grad for name, parameter in parameters}])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)


def test_the_error_in_bfloat16_is_no_larger_than_the_references(load_models):
    model, reference = load_models()
    exact = compute_logits(reference)
    with torch.autocast("cpu", torch.bfloat16):
        assert (compute_logits(model) - exact).abs().mean() < 1.5 * (compute_logits(reference) - exact).abs().mean()


@torch.no_grad()
def test_dropout_is_as_strong_as_the_references(load_models):
    samples = [torch.stack([compute_logits(module.train()) for _ in range(60)]) for module in load_models()]
    actual, expected = (logits.std(0).mean().item() for logits in samples)
    assert actual == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("split_indices", [[1, 2], [1], [2]])
@pytest.mark.parametrize("max_new_tokens", [3, 40], ids=["unprojected", "projected"])
@torch.no_grad()
def test_decoding_through_the_cache_gives_the_reference_logits(load_models, variant, split_indices, max_new_tokens):
    model, reference = load_models(variant)
    expected = compute_logits(reference)
    encoder_output = model.encode(INPUT_IDS, ATTENTION_MASK).select([0, 0, 1, 1, 2, 2])
    decoder = t5.T5Decoder(model.model.decoder, model.compute_logits, *encoder_output, max_new_tokens)
    for start, end in zip([0, *split_indices], [*split_indices, 3]):
        actual = decoder.step(DECODER_INPUT_IDS[:, start:end], decoder.reserve(end))
        torch.testing.assert_close(actual, expected[:, end - 1], atol=1e-4, rtol=1e-3)
