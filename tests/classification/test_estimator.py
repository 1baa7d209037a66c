"""What holds for every classifier."""

import shutil

import numpy as np
import pytest
import torch
import transformers
from sklearn.base import clone
from sklearn.ensemble import VotingClassifier
from sklearn.model_selection import cross_val_predict
from torch.utils._python_dispatch import TorchDispatchMode

import promptlab as pl
from promptlab.classification import ClozeModel
from promptlab.classification.callbacks import ExampleFilter
from promptlab.core import paths
from promptlab.core.devices import choose_device
from promptlab.data.validation import validate_examples
from promptlab.training import checkpoints, trainer

KINDS = [pl.FineTuning, pl.ManualPrompt, pl.Demonstrations, pl.PTuning, pl.DART, pl.PCP]
QUICK = {"steps": 4, "learning_rate": 3e-3, "device": "cpu", "dtype": "float32"}


@pytest.mark.parametrize("kind", KINDS)
def test_learns_the_training_set(tiny, reviews, kind):
    classifier = kind(tiny("roberta"), **QUICK | {"steps": 120, "dtype": None}).fit(*reviews)
    assert classifier.score(*reviews) == 1


@pytest.mark.parametrize("device", ["cpu", "cuda", "mps"])
@pytest.mark.parametrize("model", ["bert", "distilbert"])
@pytest.mark.parametrize("kind", KINDS)
def test_pairs_with_integer_labels_round_trip_on_each_device(tiny, reviews, tmp_path, kind, model, device):
    if device not in ("cpu", choose_device().type):
        pytest.skip(f"no {device} device")
    pairs = [("Was it so?", text) for text in reviews[0]]
    labels = [7, 3, 10] * 4
    words = {} if kind is pl.FineTuning else {"label_words": {3: "no", 7: "yes", 10: "science fiction"}}
    classifier = kind(tiny(model), **QUICK | {"device": device, "dtype": None}, **words)
    classifier.fit(pairs, np.array(labels), (pairs, labels))
    assert classifier.classes_.tolist() == [3, 7, 10]
    assert {tensor.device.type for tensor in classifier.module_.parameters()} == {device}
    classifier.save(tmp_path)
    loaded = kind.load(tmp_path, device=device).predict_proba(pairs)
    np.testing.assert_allclose(loaded, classifier.predict_proba(pairs), atol=1e-6)
    np.testing.assert_allclose(loaded.sum(1), 1)


@pytest.mark.parametrize("kind", KINDS)
def test_result_depends_on_seed_and_not_on_batch(tiny, reviews, kind):
    rng_state = torch.get_rng_state()
    classifier = kind(tiny("roberta"), **QUICK).fit(*reviews)
    assert torch.equal(rng_state, torch.get_rng_state())
    texts = ["Bad.", "A very long review of a film. " * 40, "A long review of a film. " * 4]
    batched = classifier.predict_proba(texts)
    np.testing.assert_allclose(np.vstack([classifier.predict_proba([text]) for text in texts]), batched, atol=1e-5)
    np.testing.assert_allclose(classifier.fit(*reviews).predict_proba(texts), batched, atol=1e-6)
    assert not np.allclose(clone(classifier).set_params(seed=1).fit(*reviews).predict_proba(texts), batched)
    assert classifier.predict([]).shape == (0,)


def test_best_checkpoint_on_dev_is_kept(tiny, reviews):
    texts, labels = reviews
    classifier = pl.ManualPrompt(tiny("roberta"), **QUICK | {"steps": 120})
    probabilities = {}

    def record_probabilities(step):
        probabilities[step] = classifier.predict_proba(texts[:2])

    classifier.fit(texts, labels, dev=(texts, labels[::-1]), watch=record_probabilities)  # learning harms this dev set
    best_step = max(classifier.dev_scores_, key=classifier.dev_scores_.get)
    assert list(probabilities) == list(range(121))
    assert list(classifier.dev_scores_) == [30, 60, 90, 120]
    assert best_step < 120
    np.testing.assert_array_equal(classifier.predict_proba(texts[:2]), probabilities[best_step])


def test_failed_fit_keeps_the_earlier_one(tiny, reviews):
    classifier = pl.PCP(tiny("roberta"), **QUICK).fit(*reviews)
    expected = classifier.predict_proba(reviews[0])
    with pytest.raises(ZeroDivisionError):
        classifier.fit(reviews[0], ["a", "b", "c"] * 4, watch=lambda step: 1 / (step - 2))
    np.testing.assert_array_equal(classifier.predict_proba(reviews[0]), expected)


@pytest.mark.parametrize(
    ("texts", "labels", "options", "message"),
    [
        (["a", " "], [0, 1], {}, "1 has no text"),
        (["a", ("b", "c")], [0, 1], {}, "1 has 2 texts"),
        ("ab", [0, 1], {}, "list of texts"),
        (["a", "b"], [0, float("nan")], {}, "1 has the label nan"),
        (["a", "b"], [0, "x"], {}, "has the label 'x'"),
        (["a", "b"], [0, 0], {}, "two classes"),
        (["a", "b", "c"], [0, 1], {}, "3 texts and 2 labels"),
        (["a", "b"], ["Pos", "pos "], {}, "only in case or spaces"),
        (["a", "b"], [0, 1], {"label_words": {0: "bad"}}, "label 1"),
        (["a", "b"], ["0", "1"], {}, "label_words needs a word for the label '0'"),
        (["a", "b"], [0, 1], {"template": "{text} Good."}, r"\[MASK\]"),
        (["a", "b"], [0, 1], {"calibration": "W0"}, "Unknown calibration"),
        (["a", "b"], [0, 1], {"steps": -1}, "steps"),
        (["a", "b"], [0, 1], {"steps": 2.5}, "steps"),
        (["a", "b"], [0, 1], {"epochs": 0}, "epochs"),
        (["a", "b"], [0, 1], {"epochs": 2, "steps": 5}, "epochs=2 or steps=5"),
    ],
)
def test_invalid_input_is_refused_before_the_model_loads(tmp_path, texts, labels, options, message):
    with pytest.raises(pl.PromptlabError, match=message):
        pl.PCP(tmp_path / "no-model", **options).fit(texts, labels)


@pytest.mark.parametrize("method", ["predict", "prompts", "consistency", "nearest_words"])
def test_unfitted_classifier_is_refused(method):
    with pytest.raises(pl.PromptlabError, match="Call fit"):
        getattr(pl.PCP("no/such-model"), method)(["a"])


@pytest.mark.parametrize(
    ("kind", "options", "example_count", "step_count"),
    [
        *[(pl.ManualPrompt, {}, *counts) for counts in [(4, 24), (32, 24), (48, 36), (800, 300), (4000, 500)]],
        (pl.FineTuning, {}, 32, 48),
        (pl.ManualPrompt, {"epochs": 3}, 10_000, 3_750),
        (pl.ManualPrompt, {"epochs": 20}, 10_000, 25_000),
        (pl.ManualPrompt, {"epochs": 1}, 4, 1),
        (pl.ManualPrompt, {"steps": 300}, 20_000, 300),
    ],
)
def test_step_count_is_exact_or_automatic(tiny, monkeypatch, kind, options, example_count, step_count):
    monkeypatch.setattr(trainer, "train", lambda _, __, groups, args, **options: trainer.sample_batches(groups, args))
    classifier = kind(tiny("roberta"), **options).fit(["x"] * example_count, ["a", "b"] * (example_count // 2))
    assert len(classifier.losses_) == step_count


@pytest.mark.parametrize("kind", KINDS)
def test_bfloat16_is_close_to_float32(tiny, reviews, tmp_path, kind):
    kind(tiny("roberta"), **QUICK).fit(*reviews).save(tmp_path)
    full, half = (kind.load(tmp_path, dtype=dtype).predict_proba(reviews[0]) for dtype in ("float32", "bfloat16"))
    assert 0 < np.abs(full - half).max() < 0.05


def test_many_batches_equal_one_batch_after_refitting(tiny, reviews):
    classifier = pl.PCP(tiny("roberta"), **QUICK | {"dtype": None})
    texts = reviews[0]
    for seed in (0, 1):
        expected = classifier.set_params(seed=seed).fit(*reviews).predict_proba(texts)
        np.testing.assert_allclose(classifier.predict_proba(texts * 100)[: len(texts)], expected, atol=0.02)


def test_model_without_lm_head_can_be_fine_tuned_but_not_prompted(tiny, reviews, tmp_path):
    for auto_class in (transformers.AutoModel, transformers.AutoTokenizer):
        auto_class.from_pretrained(tiny("roberta")).save_pretrained(tmp_path)
    assert len(pl.FineTuning(tmp_path, **QUICK).fit(*reviews).losses_) == 4
    with pytest.raises(pl.PromptlabError, match="lacks weights.*lm_head"):
        pl.PCP(tmp_path, **QUICK).fit(*reviews)


@pytest.mark.parametrize("kind", KINDS)
def test_end_of_long_text_counts_in_training_and_prediction(tiny, kind):
    texts = ["the film " * 20 + word for word in ("bad bad bad bad", "good good good good")]
    max_length = 48 if kind is pl.Demonstrations else 24
    classifier = kind(tiny("roberta"), max_length=max_length, **QUICK | {"steps": 40}).fit(texts * 2, ["no", "yes"] * 2)
    assert len(classifier.collator_.encode([(texts[0],)])[0]) > 1
    no, yes = classifier.predict_proba(texts)[:, 1]
    assert yes - no > 0.1


def test_long_text_is_processed_in_bounded_batches(tiny):
    token_counts = []

    class RecordingModel(ClozeModel):
        def forward(self, batch):
            token_counts.append(batch["input_ids"].numel())
            return super().forward(batch)

    texts = ["bad " * 5000, "good"]
    classifier = pl.ManualPrompt(tiny("roberta"), template="{text} [MASK]", module_class=RecordingModel, **QUICK)
    classifier.set_params(steps=1).fit(texts, ["no", "yes"]).predict(texts)
    assert sum(token_counts) > 10_000
    assert max(token_counts) <= 1024


class HostSyncDetector(TorchDispatchMode):
    """Fails on the operations that read a value back from the device, or copy a Python list to it."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.overloadpacket.__name__
        assert name not in ("_local_scalar_dense", "nonzero", "masked_select", "masked_scatter", "lift_fresh")
        if name.startswith(("index_put", "index")) and isinstance(args[1], list):
            assert all(index is None or index.dtype != torch.bool for index in args[1])
        return operation(*args, **kwargs or {})


@pytest.mark.parametrize("kind", KINDS)
def test_static_shapes_give_the_same_loss_without_host_sync(tiny, reviews, request, monkeypatch, kind):
    texts = ["A long review. " * 9, *reviews[0][1:]]
    classifier = kind(tiny("roberta"), max_length=64, **QUICK).fit(texts, reviews[1])
    module = classifier.module_.requires_grad_()
    collate = classifier.collator_.create_collate(validate_examples(texts, reviews[1], ["no", "yes"], 1))
    monkeypatch.setattr(torch, "rand", torch.ones)  # DART's sample depends on the batch's shape
    expected = sum(map(module.compute_loss, collate([0, 3, 7, 8, 9], 0)))
    request.getfixturevalue("static_shapes")
    batches = collate([0, 3, 7, 8, 9], 0)
    assert sum(len(batch["labels"]) for batch in batches) % 5 == 0
    with HostSyncDetector():
        loss = sum(map(module.compute_loss, batches))
        loss.backward()
    torch.testing.assert_close(loss, expected, atol=1e-4, rtol=1e-4)


def test_encoded_labels_never_become_label_words(tiny, reviews):
    classifier = pl.ManualPrompt(tiny("roberta"), template="{text} [MASK]", **QUICK | {"steps": 0})
    expected = classifier.fit(*reviews).predict_proba(reviews[0])
    with pytest.raises(pl.PromptlabError, match="cross_val_predict"):
        cross_val_predict(classifier, *reviews, cv=2, method="predict_proba")
    with pytest.raises(pl.PromptlabError, match="VotingClassifier"):
        VotingClassifier([("cloze", classifier)]).fit(*reviews)
    classifier.set_params(label_words={0: "no", 1: "yes"})
    np.testing.assert_allclose(cross_val_predict(classifier, *reviews, cv=2, method="predict_proba"), expected, 1e-4)


def test_predict_refuses_an_unknown_script_as_fit_does(tiny, reviews, tmp_path):
    shutil.copytree(tiny("bert"), tmp_path, dirs_exist_ok=True)
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "was", "bad", "good", ".", "cafe"]
    transformers.BertTokenizer({token: index for index, token in enumerate(tokens)}).save_pretrained(tmp_path)
    texts = ["good"] * 301 + ["превосходно"]
    classifier = pl.FineTuning(tmp_path, **QUICK).fit(*reviews)
    with pytest.raises(pl.PromptlabError, match="no tokens for.*превосходно"):
        classifier.predict(texts)
    with pytest.raises(pl.PromptlabError, match="no tokens for.*превосходно"):
        classifier.fit(texts, ["no", "yes"] * 151)
    with pytest.raises(pl.PromptlabError, match="no tokens for.*太差了"):
        classifier.predict(["the cafe was good 太", "the cafe 太差了"])
    assert len(classifier.predict(["café", "good 👍", "👍"])) == 3


def test_a_torch_dtype_is_saved_by_its_name(tiny, reviews, tmp_path):
    pl.FineTuning(tiny("roberta"), steps=1, dtype=torch.float32).fit(*reviews).save(tmp_path)
    assert pl.FineTuning.load(tmp_path).dtype == "float32"


def test_load_refuses_other_base_weights_unless_model_is_given(tiny, reviews, tmp_path):
    base = shutil.copytree(tiny("roberta"), tmp_path / "base")
    pl.ManualPrompt(base, **QUICK).fit(*reviews).save(tmp_path / "saved")
    model = transformers.AutoModelForMaskedLM.from_pretrained(base)
    model.get_input_embeddings().weight.data.mul_(2)
    model.save_pretrained(base)
    with pytest.raises(pl.PromptlabError, match="model="):
        pl.ManualPrompt.load(tmp_path / "saved")
    assert len(pl.ManualPrompt.load(tmp_path / "saved", model=base).predict(reviews[0])) == 12
    with pytest.raises(pl.PromptlabError, match="do not fit"):
        pl.ManualPrompt.load(tmp_path / "saved", model=tiny("bert"))


class ScaledModel(ClozeModel):
    def __init__(self, backbone, label_ids, template_ids):
        super().__init__(backbone, label_ids, template_ids)
        self.scale = torch.nn.Parameter(torch.ones(()))

    def forward(self, batch):
        return self.scale * super().forward(batch)


def test_user_module_is_trained_saved_and_loaded(tiny, reviews, tmp_path):
    classifier = pl.ManualPrompt(tiny("roberta"), module_class=ScaledModel, **QUICK).fit(*reviews)
    classifier.save(tmp_path)
    loaded = pl.ManualPrompt.load(tmp_path)
    assert loaded.module_.scale == classifier.module_.scale != 1
    np.testing.assert_allclose(loaded.predict_proba(reviews[0]), classifier.predict_proba(reviews[0]))


def test_probe_leaves_out_dropped_examples(tiny, reviews):
    classifier = pl.ManualPrompt(tiny("roberta"), template="{text} [MASK]", probe=True, **QUICK | {"steps": 0})
    texts, labels = reviews
    expected = classifier.fit(texts[1:], labels[1:]).predict_proba(texts)
    example_filter = ExampleFilter()
    example_filter.dropped_at[0] = 0.0
    np.testing.assert_allclose(classifier.fit(*reviews, callbacks=[example_filter]).predict_proba(texts), expected)
    assert not np.allclose(classifier.fit(*reviews).predict_proba(texts), expected)


@pytest.fixture
def interrupt_fit(monkeypatch):
    """interrupt_fit(fit) calls `fit`, and interrupts it just after it saved step 3."""
    save_if_due = checkpoints.Checkpoint.save_if_due

    def save_and_interrupt(self, step):
        save_if_due(self, step)
        if step == 3:
            raise KeyboardInterrupt

    def run(fit):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(checkpoints, "MIN_INTERVAL_SECONDS", -1)
            patch.setattr(checkpoints.Checkpoint, "save_if_due", save_and_interrupt)
            fit()

    return run


@pytest.mark.parametrize("kind", [pl.PCP, pl.Demonstrations, pl.DART])
def test_resumed_fit_equals_uninterrupted_fit(tiny, reviews, interrupt_fit, capsys, kind):
    def fit():
        return kind(tiny("roberta"), **QUICK | {"steps": 8, "batch_size": 2}).fit(*reviews, dev=reviews)

    interrupt_fit(fit)
    resumed = fit()
    expected = fit()
    assert capsys.readouterr().err.count("Resuming: 3 of 8") == 1
    assert resumed.losses_ == expected.losses_
    assert resumed.dev_scores_ == expected.dev_scores_
    torch.testing.assert_close(resumed.get_trained_weights(), expected.get_trained_weights(), rtol=0, atol=0)
    assert not list(paths.USER_CACHE.glob("unfinished/*"))


def test_other_data_or_settings_do_not_resume(tiny, reviews, interrupt_fit, capsys):
    class VersionedClassifier(pl.FineTuning):
        cache_key = "v1"

    classifier = VersionedClassifier(tiny("roberta"), **QUICK)
    interrupt_fit(lambda: classifier.fit(*reviews))
    classifier.fit(reviews[0], reviews[1][::-1])
    clone(classifier).set_params(learning_rate=0.1).fit(*reviews)
    VersionedClassifier.cache_key = "v2"
    classifier.fit(*reviews)
    assert "Resuming" not in capsys.readouterr().err
    VersionedClassifier.cache_key = "v1"
    classifier.fit(*reviews)
    assert "Resuming" in capsys.readouterr().err


def test_user_code_without_cache_key_leaves_no_checkpoint(tiny, reviews, monkeypatch):
    class UserClassifier(pl.ManualPrompt):
        pass

    class VersionedClassifier(pl.ManualPrompt):
        cache_key = "v1"

    directories = []
    monkeypatch.setattr(trainer, "train", lambda *_, **options: directories.append(options["checkpoint_directory"]))
    pl.ManualPrompt(tiny("roberta"), **QUICK).fit(*reviews)
    assert directories.pop()
    UserClassifier(tiny("roberta"), **QUICK).fit(*reviews)
    pl.ManualPrompt(tiny("roberta"), module_class=ScaledModel, **QUICK).fit(*reviews)
    VersionedClassifier(tiny("roberta"), module_class=ScaledModel, **QUICK).fit(*reviews)
    pl.ManualPrompt(tiny("roberta"), **QUICK).fit(*reviews, callbacks=[ExampleFilter()])
    assert directories == [None] * 4
