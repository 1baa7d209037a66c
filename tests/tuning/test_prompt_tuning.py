import json
import shutil
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
from sklearn.base import clone

import promptlab as pl
from promptlab.core.devices import choose_device
from promptlab.core.storage import save_object
from promptlab.models.loading import load_pretrained
from promptlab.tuning import vote

QUICK = {"steps": 2, "prompt_length": 4, "device": "cpu", "dtype": "float32"}
TEXTS = ["Bad.", " ".join(["A very long review of a film."] * 6)]
each_method = pytest.mark.parametrize("method", [pl.PromptTuning, pl.FullTuning])


def read_files(directory):
    return {file.name: file.read_bytes() for file in directory.glob("[!.]*")}


@pytest.mark.parametrize(("method", "learning_rate"), [(pl.PromptTuning, 1.0), (pl.FullTuning, 3e-3)])
def test_fit_learns_the_training_set(tiny, reviews, method, learning_rate):
    classifier = method(tiny("llama"), steps=150, learning_rate=learning_rate, device="cpu").fit(*reviews)
    assert classifier.score(*reviews) == 1
    if method is pl.FullTuning:
        assert classifier.written(reviews[0]).tolist() == reviews[1]


def test_written_is_none_where_greedy_decoding_generates_no_label(tiny, reviews):
    classifier = pl.PromptTuning(tiny("t5"), n_prompts=2, **QUICK | {"steps": 0}).fit(*reviews)
    assert classifier.written(TEXTS).tolist() == [None, None]


@pytest.mark.parametrize("kind", ["t5", "bart", "llama", "gpt2"])
def test_saved_prompt_gives_the_same_scores_in_peft(tiny, reviews, tmp_path, kind):
    classifier = pl.PromptTuning(tiny(kind), **QUICK).fit(*reviews)
    assert [weights.shape for weights in classifier.get_trained_weights().values()] == [(1, 4, 32)]
    classifier.save(tmp_path)
    peft_model = peft.PeftModel.from_pretrained(load_pretrained(None, tiny(kind), "cpu")[0], tmp_path)

    def score_target(input_ids, target_ids):
        if kind in ("t5", "bart"):
            inputs = {"input_ids": torch.tensor([input_ids]), "labels": torch.tensor([target_ids])}
            logits = peft_model(**inputs, attention_mask=torch.ones(1, len(input_ids))).logits[0]
        else:
            logits = peft_model(input_ids=torch.tensor([input_ids + target_ids])).logits[0, -len(target_ids) - 1 : -1]
        return logits.log_softmax(1)[range(len(target_ids)), target_ids].sum()

    layout = json.loads((tmp_path / "labels.json").read_bytes())["token_ids"]
    text_ids = classifier.tokenizer_(TEXTS, add_special_tokens=False)["input_ids"]
    inputs = [layout["before"] + ids + layout["after"] for ids in text_ids]
    expected = torch.tensor([[score_target(ids, target) for target in layout["labels"]] for ids in inputs])
    logits = classifier.map_texts(classifier.module_, [(text,) for text in TEXTS])
    torch.testing.assert_close(logits, expected, atol=2e-4, rtol=0)
    np.testing.assert_allclose(pl.PromptTuning.load(tmp_path).predict_proba(TEXTS), expected.softmax(1), atol=1e-4)


def test_full_tuning_is_saved_and_loaded(tiny, reviews, tmp_path):
    classifier = pl.FullTuning(tiny("t5"), steps=2, learning_rate=0.01, device="cpu").fit(*reviews)
    classifier.save(tmp_path)
    np.testing.assert_allclose(pl.FullTuning.load(tmp_path).predict_proba(TEXTS), classifier.predict_proba(TEXTS))


def test_version_1_ensemble_gives_the_same_outputs(tiny):
    directory = Path(__file__).parents[1] / "fixtures" / "prompt-tuning-1"
    ensemble = pl.PromptTuning.load(directory, model=tiny("t5"), device="cpu")
    expected = [[0.014942, 0.013415], [0.000567, 0.000555]]
    np.testing.assert_allclose(ensemble.member_proba(["A fine film.", "Bad."])[:, :, 1], expected, atol=1e-5)
    assert ensemble.label_words == {"no": "bad", "yes": "good"}


@pytest.mark.parametrize("device", ["cpu", "cuda", "mps"])
@pytest.mark.parametrize("kind", ["t5", "llama"])
def test_ensemble_trains_on_pairs_on_each_device(tiny, reviews, kind, device):
    if device not in ("cpu", choose_device().type):
        pytest.skip(f"no {device} device")
    pairs = [("Was it so?", text) for text in reviews[0]]
    classifier = pl.PromptTuning(tiny(kind), steps=2, n_prompts=3, device=device).fit(pairs, ["a", "b", "c"] * 4)
    assert classifier.prompts_.device.type == device
    assert np.isfinite(classifier.losses_).all()
    assert classifier.member_proba(pairs).shape == (12, 3, 3)


def test_ensemble_members_predict_independently_and_vote_on_the_whole_text(tiny, reviews):
    ensemble, single = (pl.PromptTuning(tiny("t5"), n_prompts=n, max_length=24, **QUICK).fit(*reviews) for n in (3, 1))
    member_probabilities = ensemble.member_proba(TEXTS)
    for index, prompt in enumerate(ensemble.prompts_):
        single.prompts_.copy_(prompt)
        np.testing.assert_allclose(member_probabilities[:, index], single.predict_proba(TEXTS), atol=1e-5)
    np.testing.assert_allclose(ensemble.predict_proba(TEXTS), vote(torch.tensor(member_probabilities)), atol=1e-5)


def test_ensemble_members_train_independently(tiny, reviews):
    ensemble, single = (pl.PromptTuning(tiny("t5"), n_prompts=n, **QUICK | {"steps": 6}) for n in (3, 1))
    torch.testing.assert_close(ensemble.fit(*reviews).prompts_[0], single.fit(*reviews).prompts_[0], atol=1e-2, rtol=0)


@each_method
def test_epochs_and_steps_are_exact(tiny, reviews, method):
    classifier = method(tiny("t5"), batch_size=5, device="cpu")
    assert len(clone(classifier).set_params(epochs=2).fit(*reviews).losses_) == 6
    assert len(clone(classifier).set_params(steps=4).fit(*reviews).losses_) == 4
    assert method(tiny("t5"), steps=300).count_steps(20_000) == 300
    assert method(tiny("t5")).count_steps(160) == 300
    with pytest.raises(pl.PromptlabError, match="epochs=1 or steps=2"):
        classifier.set_params(epochs=1, steps=2).fit(*reviews)


def test_initializations(tiny, reviews):
    label_words = {"no": "a", "yes": "science fiction"}
    labels, vocabulary, noise = (
        pl.PromptTuning(tiny("t5"), label_words=label_words, start=start, **QUICK | {"steps": 0}).fit(*reviews)
        for start in ("labels", "vocabulary", "random")
    )
    table = labels.model_.get_input_embeddings().weight
    torch.testing.assert_close(labels.prompts_[0, 1], table[labels.collator_.label_ids[1]].mean(0))
    assert labels.nearest_tokens(1)[0] == ["a"]
    assert (vocabulary.prompts_[0, :, None] == table).all(2).any(1).all()
    assert 0.4 < noise.prompts_.abs().max() <= 0.5


def test_every_window_of_a_long_text_has_the_instruction_and_the_end_token(tiny, reviews):
    classifier = pl.PromptTuning(tiny("t5"), instruction="Good?", max_length=32, **QUICK).fit(*reviews)
    (windows,) = classifier.collator_.encode([("word " * 100,)])
    texts = [classifier.tokenizer_.decode(window.input_ids) for window in windows]
    assert max(len(window.input_ids) for window in windows) <= 32
    assert all(text.startswith("Good?\n") and text.endswith("</s>") for text in texts)
    assert "".join(text.removeprefix("Good?\n").removesuffix("</s>") for text in texts) == "word " * 100


@each_method
@pytest.mark.parametrize("kind", ["t5", "gpt2"])
def test_the_end_of_a_long_text_counts_in_training_and_prediction(tiny, method, kind):
    texts = ["word " * 200 + suffix * 30 for suffix in ("bad ", "not ")]  # beyond GPT-2's 256 positions too
    classifiers = [method(tiny(kind), steps=1, device="cpu").fit([text, "Fine."], ["no", "yes"]) for text in texts]
    assert classifiers[0].losses_ != pytest.approx(classifiers[1].losses_)
    log_probs = np.log(classifiers[0].predict_proba(texts))
    assert np.abs(log_probs[0] - log_probs[1]).max() > 1e-3


def test_sentinel_starts_the_target_or_is_refused(tiny, reviews):
    classifier = pl.PromptTuning(tiny("t5"), sentinel=True, **QUICK).fit(*reviews)
    assert classifier.tokenizer_.decode(classifier.collator_.target_ids[0]) == "<extra_id_0>no</s>"
    with pytest.raises(pl.PromptlabError, match="no sentinel"):
        pl.PromptTuning(tiny("llama"), sentinel=True, **QUICK).fit(*reviews)


def test_t5_stored_in_float16_trains_in_float32(tiny, reviews, tmp_path):
    for component in load_pretrained(None, tiny("t5"), "cpu", "float16"):
        component.save_pretrained(tmp_path)
    classifier = pl.PromptTuning(tmp_path, steps=2, device="cpu").fit(*reviews)
    assert classifier.model_.dtype == torch.float32
    assert np.isfinite(classifier.losses_).all()


def test_unknown_script_is_refused_by_fit_and_by_every_prediction_method():
    chinese = ["这部电影很好", "太无聊了"]
    classifier = pl.PromptTuning("google-t5/t5-small", steps=0, device="cpu").fit(["Fine.", "Dull."], ["good", "bad"])
    for predict in (classifier.predict, classifier.member_proba, classifier.written):
        with pytest.raises(pl.PromptlabError, match="multilingual"):
            predict(chinese)
    with pytest.raises(pl.PromptlabError, match="multilingual"):
        classifier.fit(chinese, ["good", "bad"])


def test_save_replaces_its_own_files_with_numpy_settings_and_anagram_label_words(tiny, reviews, tmp_path):
    options = QUICK | {"prompt_length": np.int64(2), "label_words": {12: "12", 21: "21"}}
    classifier = pl.PromptTuning(tiny("t5"), **options).fit(reviews[0], [12, 21] * 6)
    for write in (classifier.export, classifier.export, classifier.save, classifier.save):
        write(tmp_path)
    assert pl.PromptTuning.load(tmp_path).prompt_length == 2


def test_export_writes_the_chosen_member(tiny, reviews, tmp_path):
    ensemble = pl.PromptTuning(tiny("t5"), n_prompts=2, **QUICK).fit(*reviews)
    ensemble.export(tmp_path, member=1)
    assert peft.load_peft_weights(str(tmp_path), "cpu")["prompt_embeddings"].equal(ensemble.prompts_[1])
    with pytest.raises(pl.PromptlabError, match="n_prompts=2"):
        ensemble.export(tmp_path, member=2)


@pytest.mark.parametrize("method_name", ["save", "export"])
@pytest.mark.parametrize("existing", ["adapter_config.json", "labels.json", "config.json", "a dial", "a later LoRA"])
def test_another_object_is_never_overwritten(tiny, reviews, tmp_path, method_name, existing):
    classifier = pl.PromptTuning(tiny("t5"), **QUICK | {"steps": 0}).fit(*reviews)
    if existing == "a dial":
        save_object(tmp_path, "ControlPE", {}, {"weight": torch.ones(1)})
    elif existing == "a later LoRA":
        classifier.export(tmp_path)
        peft.LoraConfig().save_pretrained(str(tmp_path))
    else:
        (tmp_path / existing).write_text("{}", encoding="utf-8")
    files = read_files(tmp_path)
    with pytest.raises(pl.PromptlabError, match="already holds"):
        getattr(classifier, method_name)(tmp_path)
    assert read_files(tmp_path) == files


@pytest.mark.parametrize("method_name", ["save", "export"])
def test_interrupted_write_leaves_every_old_file(tiny, reviews, tmp_path, monkeypatch, method_name):
    old, new = (pl.PromptTuning(tiny("t5"), **QUICK | {"prompt_length": n}).fit(*reviews) for n in (2, 3))
    getattr(old, method_name)(tmp_path / "prompt")
    files = read_files(tmp_path / "prompt")

    def interrupt(path, value):
        shutil.copytree(tmp_path / "prompt", tmp_path / "killed")  # what kill -9 would leave
        raise KeyboardInterrupt

    monkeypatch.setattr("promptlab.tuning.prompt_tuning.write_json", interrupt)
    with pytest.raises(KeyboardInterrupt):
        getattr(new, method_name)(tmp_path / "prompt")
    assert read_files(tmp_path / "prompt") == read_files(tmp_path / "killed") == files
