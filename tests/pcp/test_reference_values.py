"""Logits, losses, gradients and short seeded fits equal those that release 0.1.0 gave in float32."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import promptlab as pl
from promptlab.data.validation import validate_examples

REFERENCE = load_file(Path(__file__).parents[1] / "reference_values/pcp.safetensors")
CASES = {
    "FineTuning": (pl.FineTuning, "roberta", {}),
    "FineTuning pairs": (pl.FineTuning, "bert", {}),
    "ManualPrompt": (pl.ManualPrompt, "roberta", {}),
    "ManualPrompt pairs": (pl.ManualPrompt, "distilbert", {}),
    "Demonstrations": (pl.Demonstrations, "roberta", {"draws": 1}),
    "PTuning": (pl.PTuning, "roberta", {}),
    "DART": (pl.DART, "roberta", {}),
    **{f"PCP {name}": (pl.PCP, "roberta", {"calibration": name}) for name in ("WO", "WR", "SO", "none")},
    "PCP pairs": (pl.PCP, "bert", {"lam": 0.5, "tau": 0.2}),
}


def fit_case(tiny, reviews, name, **overrides):
    kind, model, options = CASES[name]
    texts = [("Was it so?", text) for text in reviews[0]] if "pairs" in name else reviews[0]
    classifier = kind(tiny(model), device="cpu", dtype="float32", **options, **overrides).fit(texts, reviews[1])
    return classifier, validate_examples(texts, reviews[1], ["no", "yes"], None)


def summarize_gradient(parameter):
    """Its norm and a fixed random projection."""
    gradient = torch.zeros(1) if parameter.grad is None else parameter.grad.flatten()
    direction = torch.randn(len(gradient), generator=torch.Generator().manual_seed(0))
    return torch.stack([gradient.norm(), gradient @ direction])


@pytest.mark.parametrize("name", CASES)
def test_logits_loss_and_gradients(tiny, reviews, name):
    no_probe = {"probe": False} if "PCP" in name else {}
    classifier, train = fit_case(tiny, reviews, name, steps=2, learning_rate=0, added_rate=0, **no_probe)
    module = classifier.module_
    collator = classifier.collator_
    parameters = [module.get_parameter(key).requires_grad_() for key in sorted(classifier.get_trained_weights())]
    indices = [0, 2, 4, 7, 8, 11]
    batches = collator.create_collate(train)(indices, 0)
    if name == "Demonstrations":  # with the demonstrations of prediction, since training samples its own
        examples = collator.encode([train.texts[index] for index in indices])
        batches = collator.create_micro_batches(examples, [train.targets[index] for index in indices])
    torch.manual_seed(0)
    loss = sum(map(module.compute_loss, batches))
    loss.backward()
    actual = {
        "logits": classifier.map_texts(module, train.texts),
        "loss": loss,
        "gradients": torch.stack([summarize_gradient(parameter) for parameter in parameters]),
    }
    expected = {key: REFERENCE[f"{name}/{key}"] for key in actual}
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", [name for name in CASES if name != "Demonstrations"])
def test_seeded_fit(tiny, reviews, name):
    classifier, train = fit_case(tiny, reviews, name, steps=4, learning_rate=3e-3)
    actual = {
        "fit_losses": torch.tensor(classifier.losses_),
        "fit_probabilities": torch.tensor(classifier.predict_proba(train.texts)).float(),
    }
    expected = {key: REFERENCE[f"{name}/{key}"] for key in actual}
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=2e-3)
