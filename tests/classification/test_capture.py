"""Which fits ask for CUDA graphs. A replay runs no Python, so it would skip a user's code without an error."""

import pytest

import promptlab as pl
from promptlab.classification import ClozeModel
from promptlab.training import trainer
from promptlab.training.callbacks import Callback
from promptlab.udg import UDA


class UserModel(ClozeModel):
    pass


class DeclaredModel(ClozeModel):
    supports_cuda_graphs = True


class StepLogger(Callback):
    def on_step_end(self, state):
        self.step = state.step


class GradientLogger(Callback):
    def on_pre_optimizer_step(self, state):
        self.step = state.step


@pytest.fixture
def requests_capture(tiny, reviews, monkeypatch):
    """requests_capture(...) fits a classifier, and returns the `capture` argument of its last training run."""
    captures = []
    monkeypatch.setattr(trainer, "train", lambda *_, capture, **__: captures.append(capture) or [])

    def fit(classifier_class, model="roberta", callbacks=(), **settings):
        classifier_class(tiny(model), steps=1, device="cpu", **settings).fit(*reviews, callbacks=callbacks)
        return captures[-1]

    return fit


@pytest.mark.parametrize(
    ("classifier_class", "model", "settings"),
    [
        *((kind, "roberta", {}) for kind in (pl.FineTuning, pl.ManualPrompt, pl.Demonstrations, pl.PTuning, pl.DART)),
        (pl.PCP, "bert", {}),
        (UDA, "roberta", {"unlabelled": ["A film.", "A book."]}),
        *((kind, model, {}) for kind in (pl.PromptTuning, pl.FullTuning) for model in ("t5", "llama")),
    ],
)
def test_built_in_methods_are_captured(requests_capture, classifier_class, model, settings):
    assert requests_capture(classifier_class, model, **settings)


def test_a_model_without_an_optimized_path_is_not_captured(requests_capture):
    assert not requests_capture(pl.ManualPrompt, "distilbert")


@pytest.mark.parametrize(("module_class", "expected"), [(UserModel, False), (DeclaredModel, True)])
def test_a_users_module_is_captured_only_if_it_declares_support(requests_capture, module_class, expected):
    assert requests_capture(pl.ManualPrompt, module_class=module_class) is expected


@pytest.mark.parametrize(("callback_class", "expected"), [(StepLogger, True), (GradientLogger, False)])
def test_only_a_callback_inside_the_step_prevents_capture(requests_capture, callback_class, expected):
    assert requests_capture(pl.ManualPrompt, callbacks=[callback_class()]) is expected
