"""Tracing a graph takes several seconds, so the quick tests share two exports, and the slow ones cover the rest."""

import json
import runpy
import shutil
import subprocess
import sys
import venv

import numpy as np
import pytest
import torch
import transformers

import promptlab as pl
from promptlab.classification import ClozeModel
from promptlab.core.batching import pad_sequences
from promptlab.core.paths import COURSE

QUICK = {"steps": 4, "learning_rate": 3e-3, "max_length": 96, "device": "cpu", "dtype": "float32"}
TEXTS = ["A", " Bad film! ", "Is <mask> or </s> text?", "naïve 東京 {text}", "A long review of a film. " * 30]
PAIRS = [*zip(TEXTS, TEXTS[::-1]), (TEXTS[-1], TEXTS[-1])]
TRAIN_TEXTS = [f"The {thing} was {word}." for thing in ("film", "long meal") for word in ("bad", "good", "so")]
# Mirrored pairs would make two classes tie exactly on a pair of equal texts, and rounding would choose the label.
TRAIN_PAIRS = list(zip(TRAIN_TEXTS, TRAIN_TEXTS[1:] + TRAIN_TEXTS[:1]))
LABELS = ["no", "yes", "science fiction"] * 2


def load_predictor(directory):
    return runpy.run_path(str(directory / "predict.py"))["Predictor"]()


def read_files(directory):
    return {file.name: file.read_bytes() for file in directory.iterdir() if not file.name.startswith(".")}


def assert_export_matches(classifier, directory, texts):
    predictor = load_predictor(directory)
    expected = classifier.predict_proba(texts)
    assert np.ptp(expected, axis=0).max() > 1e-3  # the comparison is not between constants
    np.testing.assert_allclose(predictor.predict_proba(texts), expected, atol=1e-4, rtol=0)
    assert predictor.predict(texts) == classifier.predict(texts).tolist()


def assert_pipeline_matches(classifier, directory, pairs):
    pipeline = transformers.pipeline("text-classification", str(directory), top_k=None, device="cpu")
    outputs = pipeline([{"text": first, "text_pair": second} for first, second in pairs])
    scores = [{item["label"]: item["score"] for item in output} for output in outputs]
    probabilities = [[row[label] for label in classifier.classes_] for row in scores]
    np.testing.assert_allclose(probabilities, classifier.predict_proba(pairs), atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def pcp_export(tiny, tmp_path_factory):
    classifier = pl.PCP(tiny("roberta"), template="{text}. It was [MASK].", **QUICK).fit(TRAIN_TEXTS, LABELS)
    classifier.calibrate(TRAIN_TEXTS, classifier.predict(TRAIN_TEXTS), precision=0.6)
    directory = tmp_path_factory.mktemp("pcp")
    classifier.export_model(directory)
    return classifier, directory


@pytest.fixture(scope="module")
def fine_tuning_export(tiny, tmp_path_factory):
    classifier = pl.FineTuning(tiny("bert"), **QUICK).fit(TRAIN_PAIRS, LABELS)
    classifier.calibrate(TRAIN_PAIRS, classifier.predict(TRAIN_PAIRS))
    directory = tmp_path_factory.mktemp("fine-tuning")
    classifier.export_model(directory)
    return classifier, directory


@pytest.fixture
def pcp(pcp_export, monkeypatch):
    """The exported PCP, whose further exports copy the graph that is already traced."""
    classifier, directory = pcp_export
    target = "promptlab.classification.export.write_onnx_model"
    monkeypatch.setattr(target, lambda *arguments: shutil.copy(directory / "model.onnx", arguments[-1]))
    return classifier


def test_calibrated_pcp_with_a_probe_matches(pcp_export):
    classifier, directory = pcp_export
    assert_export_matches(classifier, directory, TEXTS)
    texts = [*TEXTS, *TRAIN_TEXTS]
    expected = classifier.predict_or_abstain(texts).tolist()
    assert None in expected and expected[-1] is not None
    assert load_predictor(directory).predict_or_abstain(texts) == expected


def test_fine_tuning_on_pairs_matches_in_onnx_and_in_pipeline(fine_tuning_export):
    assert_export_matches(*fine_tuning_export, PAIRS)
    assert_pipeline_matches(*fine_tuning_export, [*TRAIN_PAIRS, ("Is <mask> text?", "And </s>?")])


def test_calibrated_ensemble_of_two_tokenizers_matches(pcp_export, tiny, tmp_path):
    embeddings = pl.EmbeddingClassifier(tiny("bert"), C=0.1, max_length=64, device="cpu").fit(TRAIN_TEXTS, LABELS)
    ensemble = pl.Ensemble.from_fitted([pcp_export[0], embeddings]).calibrate(TRAIN_TEXTS, LABELS)
    assert ensemble.temperature_ != pytest.approx(pcp_export[0].temperature_)
    ensemble.export_model(tmp_path)
    assert_export_matches(ensemble, tmp_path, TEXTS)


def test_graph_takes_a_padded_batch(pcp_export):
    classifier, directory = pcp_export
    texts = classifier.validate_inputs(TEXTS[:3])
    input_ids, token_types = zip(*(window for (window,) in classifier.collator_.encode(texts)))
    inputs = {
        "input_ids": input_ids,
        "attention_mask": [[1] * len(ids) for ids in input_ids],
        "token_types": token_types,
    }
    (model,) = load_predictor(directory).models
    (logits,) = model.session.run(None, {k: pad_sequences(v).numpy() for k, v in inputs.items()})
    np.testing.assert_allclose(torch.tensor(logits).softmax(1), classifier.predict_proba(TEXTS[:3]), atol=1e-4)


def test_export_holds_no_local_path_or_promptlab_import(fine_tuning_export):
    classifier, directory = fine_tuning_export
    for content in read_files(directory).values():
        assert not any(text.encode() in content for text in (str(COURSE), classifier.model, "from promptlab"))


def test_script_reads_pairs_from_standard_input(fine_tuning_export):
    classifier, directory = fine_tuning_export
    pairs = [("naïve", "東京"), TRAIN_PAIRS[0]]
    lines = "".join(f"{first}\t{second}\n" for first, second in pairs).encode()
    output = subprocess.check_output([sys.executable, directory / "predict.py"], input=lines)
    probabilities = [json.loads(line)["probability"] for line in output.splitlines()]
    np.testing.assert_allclose(probabilities, classifier.predict_proba(pairs).max(1), atol=1e-4)


def test_script_refuses_invalid_input(fine_tuning_export):
    predictor = load_predictor(fine_tuning_export[1])
    for texts in ("ab", ["one text"], [("a", " ")], [("a", None)]):
        with pytest.raises(ValueError, match="list of texts|2 non-empty"):
            predictor.predict(texts)
    with pytest.raises(ValueError, match="without a threshold"):
        predictor.predict_or_abstain(PAIRS)
    assert predictor.predict([]) == []


def test_export_replaces_an_earlier_one_and_keeps_other_files(pcp, pcp_export, tmp_path):
    (tmp_path / "notes.txt").write_bytes(b"mine")
    pcp.export_model(tmp_path)
    pcp.export_model(tmp_path)
    assert read_files(tmp_path) == read_files(pcp_export[1]) | {"notes.txt": b"mine"}


@pytest.mark.parametrize("name", ["predict.py", "tokenizer.json", "classifier.json", "config.json"])
@pytest.mark.parametrize("has_earlier_export", [False, True])
def test_foreign_or_edited_file_is_not_replaced(pcp, tmp_path, name, has_earlier_export):
    if has_earlier_export:
        pcp.export_model(tmp_path)
    original = read_files(tmp_path).get(name, b"{}")
    (tmp_path / name).write_bytes(original.replace(b'"yes"', b'"agreed"') + b"\n")
    expected = read_files(tmp_path)
    with pytest.raises(pl.PromptlabError, match=name):
        pcp.export_model(tmp_path)
    assert read_files(tmp_path) == expected


def test_export_is_not_mixed_with_one_of_another_kind(pcp, fine_tuning_export, tmp_path):
    shutil.copytree(fine_tuning_export[1], tmp_path, dirs_exist_ok=True)
    with pytest.raises(pl.PromptlabError, match="another model's config.json"):
        pcp.export_model(tmp_path)
    assert read_files(tmp_path) == read_files(fine_tuning_export[1])


def test_export_with_other_probabilities_is_not_written(pcp, tmp_path, monkeypatch):
    pcp.export_model(tmp_path)
    expected = read_files(tmp_path)
    encode = pcp.collator_.encode
    monkeypatch.setattr(pcp.collator_, "encode", lambda texts: encode([(text.upper(),) for (text,) in texts]))
    with pytest.raises(pl.PromptlabError, match="probabilities differ"):
        pcp.export_model(tmp_path)
    assert read_files(tmp_path) == expected


def test_bfloat16_classifier_is_exported_in_float32_with_a_warning(pcp, tmp_path):
    pcp.save(tmp_path / "saved")
    with pytest.warns(UserWarning, match="dtype='float32'"):
        pl.PCP.load(tmp_path / "saved", dtype="bfloat16").export_model(tmp_path / "export")
    assert_export_matches(pcp, tmp_path / "export", TEXTS)


def test_impossible_exports_are_refused_before_writing(pcp, tiny, tmp_path, monkeypatch):
    with pytest.raises(pl.PromptlabError, match="Call fit"):
        pl.PCP("no/such-model").export_model(tmp_path / "export")
    with pytest.raises(pl.PromptlabError, match="for encoders"):
        pl.PromptTuning(tiny("t5"), steps=0).fit(TRAIN_TEXTS, LABELS).export_model(tmp_path / "export")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(pl.PromptlabError, match="pip install onnx"):
        pcp.export_model(tmp_path / "export")
    assert not (tmp_path / "export").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "model", "is_pair", "options"),
    [
        (pl.EmbeddingClassifier, "bert", True, {}),
        (pl.ManualPrompt, "distilbert", False, QUICK | {"template": "{text} [MASK]", "probe": True}),
        (pl.Demonstrations, "xlm-roberta", False, QUICK | {"max_length": 128, "per_class": 2}),
        (pl.PTuning, "bert", False, QUICK),
        (pl.PTuning, "roberta", True, QUICK),  # a second trace of an LSTM in one process takes another path in torch
        (pl.DART, "roberta", True, QUICK | {"template": "{b} So [MASK]: {a}!"}),
        (pl.PCP, "bert", True, QUICK | {"probe": False}),
    ],
)
def test_every_kind_matches(tiny, tmp_path, kind, model, is_pair, options):
    classifier = kind(tiny(model), **options).fit(TRAIN_PAIRS if is_pair else TRAIN_TEXTS, LABELS)
    classifier.export_model(tmp_path)
    assert_export_matches(classifier, tmp_path, PAIRS if is_pair else TEXTS)


@pytest.mark.slow
def test_udg_with_integer_labels_matches(tiny, tmp_path):
    classifier = pl.ManualPrompt(tiny("roberta"), label_words={3: "bad", 7: "good"}, **QUICK)
    udg = pl.UDG(None, task="Reviews.", labels={3: "Bad:", 7: "Good:"}, classifier=classifier, anneal=False)
    udg.fit_generated({"text": TRAIN_TEXTS, "label": [3, 7] * 3}).export_model(tmp_path)
    assert_export_matches(udg, tmp_path, TEXTS)


@pytest.mark.slow
def test_architecture_with_another_head_is_exported_for_onnx_only(tiny, tmp_path):
    classifier = pl.FineTuning(tiny("distilbert"), **QUICK | {"steps": 20}).fit(TRAIN_TEXTS, LABELS)
    with pytest.warns(UserWarning, match="not in `pipeline`"):
        classifier.export_model(tmp_path)
    assert not (tmp_path / "config.json").exists()
    assert_export_matches(classifier, tmp_path, TEXTS)


@pytest.mark.slow
def test_module_that_cannot_be_traced_is_refused(tiny, tmp_path):
    class BranchingModel(ClozeModel):
        def forward(self, batch):
            return super().forward(batch) * (2 if batch["input_ids"].sum() > 900 else 1)

    classifier = pl.ManualPrompt(tiny("bert"), module_class=BranchingModel, **QUICK).fit(TRAIN_TEXTS, LABELS)
    with pytest.raises(pl.PromptlabError, match="cannot convert BranchingModel"):
        classifier.export_model(tmp_path)
    assert read_files(tmp_path) == {}


PREDICT = """
import importlib.util, json, sys
assert not any(map(importlib.util.find_spec, ["promptlab", "torch", "transformers"]))
from predict import Predictor
print(json.dumps(Predictor().predict_proba(json.load(sys.stdin)).tolist()))
"""


@pytest.mark.slow
def test_exports_run_with_only_onnxruntime_and_tokenizers(pcp_export, fine_tuning_export, tmp_path):
    venv.create(tmp_path)
    python = tmp_path / "bin" / "python"
    install = [sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-compile"]
    subprocess.run([*install, "-c", COURSE / "constraints.txt", "onnxruntime", "tokenizers"], check=True)
    for (classifier, directory), texts in [(pcp_export, TEXTS), (fine_tuning_export, PAIRS)]:
        output = subprocess.check_output([python, "-EBc", PREDICT], cwd=directory, input=json.dumps(texts).encode())
        np.testing.assert_allclose(json.loads(output), classifier.predict_proba(texts), atol=1e-4, rtol=0)


PIPELINE = """
import json, sys
sys.modules["promptlab"] = None  # importing it fails
import transformers
print(json.dumps(transformers.pipeline("text-classification", ".", device="cpu")(sys.argv[1:])))
"""


@pytest.mark.slow
def test_roberta_runs_in_pipeline_without_promptlab(tiny, tmp_path):
    model = shutil.copytree(tiny("roberta"), tmp_path / "base")
    # RoBERTa gives its padding id no position, and the tiny model's is that of </s>. No text here has token 4.
    transformers.AutoConfig.from_pretrained(model, pad_token_id=4).save_pretrained(model)
    classifier = pl.FineTuning(model, **QUICK).fit(TRAIN_TEXTS, LABELS)
    classifier.export_model(tmp_path / "export")
    outputs = json.loads(
        subprocess.check_output([sys.executable, "-c", PIPELINE, *TRAIN_TEXTS], cwd=tmp_path / "export")
    )
    assert [output["label"] for output in outputs] == classifier.predict(TRAIN_TEXTS).tolist()
    expected = classifier.predict_proba(TRAIN_TEXTS).max(1)
    np.testing.assert_allclose([output["score"] for output in outputs], expected, atol=1e-4, rtol=0)
