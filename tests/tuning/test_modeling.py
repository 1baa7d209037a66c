"""The modules, against the values that release 0.1.0 computed on the same tiny models."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from torch.overrides import TorchFunctionMode

import promptlab as pl
from promptlab.data.validation import validate_examples
from promptlab.tuning.modeling import GradientNormalization, vote

EXPECTED = load_file(Path(__file__).parents[1] / "reference_values" / "tuning.safetensors")
SETTINGS = {
    "label_words": {"no": "bad", "yes": "very good"},
    "instruction": "Good?",
    "batch_size": 6,
    "device": "cpu",
    "dtype": "float32",
}
VARIANTS = {
    "prompt": (pl.PromptTuning, {"prompt_length": 4}),
    "ensemble": (pl.PromptTuning, {"prompt_length": 4, "n_prompts": 3}),
    "full": (pl.FullTuning, {}),
}
each_variant = pytest.mark.parametrize("variant", VARIANTS)
each_kind = pytest.mark.parametrize("kind", ["t5", "bart", "llama", "gpt2"])


def summarize_gradients(gradients):
    """Return the norm, and eight fixed random projections."""
    flat = torch.cat([gradient.flatten() for gradient in gradients]).double()
    projection = torch.randn(8, len(flat), generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    return torch.cat([flat.norm()[None], projection @ flat]).float()


@each_kind
@each_variant
def test_logits_loss_and_gradients_equal_the_release(tiny, reviews, shape_mode, kind, variant):
    method, options = VARIANTS[variant]
    classifier = method(tiny(kind), steps=0, **SETTINGS, **options).fit(*reviews)
    examples = validate_examples(*reviews, ["no", "yes"], 1)
    logits = classifier.map_texts(classifier.module_, examples.texts)
    torch.testing.assert_close(logits, EXPECTED[f"{kind}.{variant}.logits"], atol=1e-4, rtol=1e-5)

    parameters = list(classifier.model_.requires_grad_().parameters()) if variant == "full" else [classifier.prompts_]
    batches = classifier.collator_.create_collate(examples)(list(range(12)), 0)
    loss = sum(map(classifier.module_.compute_loss, batches))
    torch.testing.assert_close(loss, EXPECTED[f"{kind}.{variant}.loss"])
    expected = EXPECTED[f"{kind}.{variant}.gradient"]
    summary = summarize_gradients(torch.autograd.grad(loss, parameters))
    torch.testing.assert_close(summary, expected, atol=1e-4 * expected[0].item(), rtol=0)


@each_kind
@each_variant
def test_seeded_fit_equals_the_release(tiny, reviews, kind, variant):
    method, options = VARIANTS[variant]
    classifier = method(tiny(kind), steps=4, **SETTINGS, **options).fit(*reviews)
    assert classifier.losses_ == pytest.approx(EXPECTED[f"{kind}.{variant}.fit_losses"].tolist(), rel=1e-3)
    expected = EXPECTED[f"{kind}.{variant}.fit_probabilities"].numpy()
    assert classifier.predict_proba(reviews[0]) == pytest.approx(expected, abs=1e-3)


class HostSyncDetector(TorchFunctionMode):
    """Fails on the calls that read a value back from the device, or copy a Python list to it."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert function.__name__ not in ("item", "tolist", "cpu", "nonzero", "tensor", "__bool__", "__int__")
        return function(*args, **kwargs or {})


@each_variant
@pytest.mark.parametrize("kind", ["t5", "llama"])
def test_loss_has_no_host_sync(tiny, reviews, static_shapes, monkeypatch, kind, variant):
    method, options = VARIANTS[variant]
    classifier = method(tiny(kind), steps=0, **SETTINGS, **options).fit(*reviews)
    batches = classifier.collator_.create_collate(validate_examples(*reviews, ["no", "yes"], 1))([0, 2, 8], 0)
    module = classifier.module_.requires_grad_().train()
    # transformers reads the attention mask on the host, except during a capture.
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with HostSyncDetector():
        loss = sum(map(module.compute_loss, batches))
    assert loss.isfinite()


def test_gradients_are_normalized_in_place_and_a_zero_gradient_stays():
    prompts = torch.zeros(3, 4, 32, requires_grad=True)
    gradient = torch.ones(3, 4, 32) * torch.tensor([100.0, 0.01, 0.0])[:, None, None]
    prompts.grad = gradient
    GradientNormalization().on_pre_optimizer_step(SimpleNamespace(parameters={"prompts": prompts}))
    assert gradient.norm(dim=(1, 2)).tolist() == pytest.approx([1, 1, 0])


def test_majority_beats_one_confident_member_and_confidence_breaks_a_tie():
    assert vote(torch.tensor([[[0.51, 0.49], [0.51, 0.49], [0.0, 1.0]]])).argmax() == 0
    assert vote(torch.tensor([[[0.51, 0.49], [0.0, 1.0]]])).argmax() == 1
