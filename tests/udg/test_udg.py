import random
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors.torch import load_file
from sklearn.base import clone

import promptlab as pl
from promptlab.core import paths
from promptlab.generation.base import Generator, IncompleteError
from promptlab.generation.sampling import SamplingParams
from promptlab.udg import DefaultClassifier, predict_with_generator
from promptlab.udg.filtering import assign_statuses, clean_reply

TESTS = Path(__file__).parents[1]
LABELS = {"no": "A bad review:", "yes": "A good review:"}
UNLABELLED = ["It was a film.", "I read it\nall night.", "So-so.", "Never again!", "What a trip."]


def generate_reviews(prompts):
    """Return texts whose last word gives the label."""
    rng = random.Random(0)
    return [f" Film {rng.randrange(10**4)} was {prompt.split()[-2]}.\n\nSample:" for prompt in prompts]


class FakeGenerator(Generator):
    """Saves its texts as the real generators do, and refuses the prompts at `refused_indices`."""

    cache_key = "1"
    refused_indices = ()
    generated_count = 0

    def _generate(self, prompts, seeds, sampling, plain, cache):
        self.last_sampling = sampling
        for index, (seed, text) in enumerate(zip(seeds, generate_reviews(prompts))):
            if seed not in cache.entries and index not in self.refused_indices:
                cache.add(seed, text)
                self.generated_count += 1
        texts = [cache.entries.get(seed, "") for seed in seeds]
        if not all(texts):
            raise IncompleteError("Some prompts were refused: content_filter.", texts)
        return texts


def list_cached_files():
    return [path for path in paths.USER_CACHE.rglob("*") if path.is_file()]


@pytest.fixture
def create_udg(tiny):
    def create(generator=generate_reviews, steps=4, **options):
        classifier = pl.FineTuning(tiny("roberta"), steps=steps, learning_rate=3e-3, device="cpu", dtype="float32")
        defaults = {"task": "Reviews.", "labels": LABELS, "n_per_class": 10, "classifier": classifier}
        return pl.UDG(generator, **defaults | options)

    return create


def flip_labels(rows, is_flipped):
    return rows.assign(label=rows["label"].mask(is_flipped, rows["label"].map({"no": "yes", "yes": "no"})))


def test_prompt_is_the_task_then_k_examples_then_the_description(create_udg):
    prompts = []

    def record_prompts(batch):
        prompts.extend(batch)
        return generate_reviews(batch)

    create_udg(record_prompts, k=2, samples_per_prompt=4).generate(UNLABELLED)
    assert (len(prompts), len(set(prompts))) == (20, 6)
    task, first, second, description = prompts[0].split("\n\n")
    assert (task, description) == ("Reviews.", "A bad review:")
    assert {first, second} < {f"Sample: {' '.join(text.split())}" for text in UNLABELLED}


def test_statuses_of_empty_duplicate_and_copied_texts():
    prompts = ["Sample: So-so.\n\nSample: one two three four five six seven eight nine"]
    texts = ["...", "Fine!", "fine", "so so", "Zero one two three four five six seven eight", "one two three", "好看"]
    assert assign_statuses(texts, prompts) == ["empty", "kept", "duplicate", "copied", "copied", "kept", "kept"]
    assert clean_reply('\nA bad review:\n"Dull."\nHope that helps!', "A bad review:") == "Dull."


def test_reasoning_never_becomes_a_text(create_udg):
    replies = ["<think>\nThe user wants a review.\n</think>\n\nDull.", "<think>\nThe user wants"]
    rows = create_udg(lambda _: replies, n_per_class=1).generate(UNLABELLED)
    assert rows[["text", "status"]].to_numpy().tolist() == [["Dull.", "kept"], ["", "empty"]]


def test_examples_are_shortened_until_the_prompt_fits(tiny, create_udg):
    generator = pl.LocalGenerator(tiny(), device="cpu")
    texts = [f"{index} long words " * 200 for index in range(40)]
    assert len(create_udg(generator, n_per_class=2, max_new_tokens=4).generate(texts)) == 4
    with pytest.raises(pl.PromptlabError, match="Lower k"):
        create_udg(generator, k=40).generate(texts)


@pytest.mark.parametrize(
    ("generator_settings", "udg_settings", "expected"),
    [
        ({}, {}, (48, 0.8, 40)),
        ({"max_new_tokens": 64}, {}, (64, 0.8, 40)),
        ({"max_new_tokens": 2000, "temperature": 1.2, "top_k": 5}, {}, (2000, 1.2, 5)),
        ({"max_new_tokens": 2000, "temperature": 0, "top_k": 5}, {"max_new_tokens": 48, "temperature": 1}, (48, 1, 5)),
    ],
)
def test_sampling_settings_are_udgs_then_the_generators_then_the_defaults(
    create_udg, generator_settings, udg_settings, expected
):
    generator = FakeGenerator("model", **generator_settings)
    create_udg(generator, **udg_settings).generate(UNLABELLED)
    assert generator.last_sampling == SamplingParams(*expected, one_line=True)


@pytest.mark.parametrize("refused_count", [8, 60])
def test_refused_prompt_costs_one_example_and_leaves_no_text_on_disk(create_udg, refused_count):
    generator = FakeGenerator("model")
    generator.refused_indices = range(refused_count)
    udg = create_udg(generator, n_per_class=100)
    for method in (udg.generate, udg.fit):
        with pytest.warns(UserWarning, match="content_filter"):
            method(UNLABELLED)
        assert not list_cached_files()
    assert len(udg.rows_) == 200
    assert udg.rows_.index[udg.rows_["status"] == "empty"].tolist() == list(range(refused_count))


def test_refusal_of_every_prompt_raises_the_generators_error(create_udg):
    generator = FakeGenerator("model")
    generator.refused_indices = range(20)
    with pytest.raises(pl.PromptlabError, match="content_filter"):
        create_udg(generator).fit(UNLABELLED)


def test_generated_texts_survive_a_failed_training(create_udg):
    generator = FakeGenerator("model")
    udg = create_udg(generator).set_params(classifier__max_length=2)
    with pytest.raises(pl.PromptlabError, match="max_length"):
        udg.fit(UNLABELLED)
    assert list_cached_files()
    repeated = clone(udg).set_params(classifier__max_length=64).fit(UNLABELLED)
    assert repeated.generated_.equals(udg.generated_)
    assert generator.generated_count == 20
    assert not list_cached_files()


def test_annealing_drops_flipped_labels_and_never_real_examples(create_udg):
    udg = create_udg(steps=100, n_per_class=80)
    rows = udg.generate(UNLABELLED).query("status == 'kept'").reset_index(drop=True)
    is_flipped = rows.index % 11 == 0
    rows = flip_labels(rows, is_flipped)
    udg.fit_generated(rows, real=(["Film 1 was good."], ["no"]))
    is_dropped = udg.rows_["status"] == "dropped"
    assert is_dropped[is_flipped].mean() > 0.9 > 0.1 > is_dropped[~is_flipped].mean()
    assert len(udg.rows_) == len(rows)
    assert udg.predict(["Film 7321 was bad.", "Film 7321 was good."]).tolist() == ["no", "yes"]
    udg.set_params(anneal=False, classifier__steps=1).fit_generated(udg.rows_)
    assert set(udg.rows_["status"]) == {"kept"}


def test_seeded_fit_equals_the_release(create_udg):
    expected = load_file(TESTS / "reference_values" / "udg.safetensors")
    udg = create_udg(steps=20, n_per_class=20)
    rows = udg.generate(UNLABELLED)
    udg.fit_generated(flip_labels(rows, rows.index % 5 == 0))
    np.testing.assert_allclose(udg.classifier_.losses_, expected["udg.losses"], atol=2e-3)
    np.testing.assert_allclose(udg.rows_["dropped at"], expected["udg.dropped_at"], atol=1e-6)


def test_class_that_generation_empties_keeps_its_index_and_is_named(create_udg):
    def skip_one_class(prompts):
        return ["" if "odd" in prompt else text for prompt, text in zip(prompts, generate_reviews(prompts))]

    with pytest.warns(UserWarning, match="'maybe'"):
        udg = create_udg(skip_one_class, labels=LABELS | {"maybe": "An odd review:"}).fit(UNLABELLED)
    assert udg.classes_.tolist() == ["maybe", "no", "yes"]
    assert udg.predict_proba(["Fine."]).shape == (1, 3)


def test_class_that_annealing_empties_keeps_its_index_and_is_named(tiny, create_udg, tmp_path):
    predictions = {"Odd.": "yes", "Strange.": "yes", "Dull.": "maybe", "Bad.": "no", "Good.": "yes"}

    class ScriptedClassifier(pl.FineTuning):
        def compute_log_probs(self, texts):
            is_predicted = [self.classes_ == predictions.get(text) for (text,) in texts]
            log_probs = super().compute_log_probs(texts)
            return (log_probs + 20 * log_probs.new_tensor(np.array(is_predicted))).log_softmax(1)

    classifier = ScriptedClassifier(tiny("roberta"), steps=3, device="cpu")
    udg = create_udg(labels=LABELS | {"maybe": "An odd review:"}, classifier=classifier)
    rows = pd.DataFrame({"text": list(predictions), "label": ["maybe", "maybe", "no", "no", "yes"]})
    with pytest.warns(UserWarning, match=r"left for \['maybe'\]"):
        udg.fit_generated(rows)
    assert udg.rows_["status"].tolist() == ["dropped"] * 3 + ["kept"] * 2
    udg.save(tmp_path)
    for fitted in (udg, pl.UDG.load(tmp_path)):
        assert fitted.classes_.tolist() == ["maybe", "no", "yes"]
        assert fitted.predict_proba(["Fine."]).shape == (1, 3)


def test_generator_that_does_not_sample_is_named(create_udg):
    with pytest.raises(pl.PromptlabError, match="not sampling"):
        create_udg(lambda prompts: ["The same."] * len(prompts)).fit(UNLABELLED)
    with pytest.raises(pl.PromptlabError, match="temperature=0 "):
        create_udg(FakeGenerator("model", temperature=0)).fit(UNLABELLED)


def test_integer_labels_and_rows_survive_save_and_export(create_udg, tmp_path):
    def generate_formulas(prompts):
        return ["=" + text.strip() for text in generate_reviews(prompts)]

    udg = create_udg(generate_formulas, labels=dict(enumerate(LABELS.values())))
    udg.fit(UNLABELLED).save(tmp_path)
    loaded = pl.UDG.load(tmp_path)
    np.testing.assert_allclose(loaded.predict_proba(UNLABELLED), udg.predict_proba(UNLABELLED), atol=1e-6)
    pd.testing.assert_frame_equal(loaded.rows_, udg.rows_)
    assert loaded.labels == udg.labels
    for name, prefix in [("rows.jsonl", "=Film"), ("rows.csv", "'=Film")]:
        loaded.export(tmp_path / name)
        assert (tmp_path / name).read_text(encoding="utf-8").count(prefix) == (udg.rows_["status"] == "kept").sum()


def test_version_1_object_gives_the_same_outputs(tiny):
    udg = pl.UDG.load(TESTS / "fixtures" / "udg-1", model=tiny("roberta"), device="cpu")
    np.testing.assert_allclose(udg.predict_proba(["A fine film.", "Bad."])[:, 1], [0.560664, 0.483068], atol=1e-5)
    assert udg.rows_.loc[3, ["text", "label", "status"]].tolist() == ["Film 3 was good.", 1, "kept"]


def test_default_classifier_sees_every_example_and_is_saved(tiny, create_udg, tmp_path):
    assert [DefaultClassifier().count_steps(count) for count in (160, 1000, 16_000)] == [40, 63, 1000]
    udg = create_udg(classifier=DefaultClassifier(tiny("roberta"), steps=1, device="cpu")).fit(UNLABELLED)
    udg.save(tmp_path)
    np.testing.assert_allclose(pl.UDG.load(tmp_path).predict_proba(UNLABELLED), udg.predict_proba(UNLABELLED))


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({"labels": ["no", "yes"]}, {}, "labels="),
        ({"labels": {"no": "A review:"}}, {}, "two classes"),
        ({"labels": {0: "Bad:", 1: "Good:"}, "classifier": None}, {}, "DefaultClassifier.*label_words"),
        ({"temperature": 0}, {}, "temperature"),
        ({"top_k": 0}, {}, "top_k"),
        ({}, {"y": ["no"] * 5}, "real="),
        ({}, {"dev": (["a"], ["bad"])}, "'bad' is not among"),
    ],
)
def test_invalid_input_is_refused_before_generation(create_udg, options, arguments, message):
    with pytest.raises(pl.PromptlabError, match=message):
        create_udg(lambda _: pytest.fail("generated"), **options).fit(UNLABELLED, **arguments)


def test_classifier_of_a_users_class_is_loaded(tiny, create_udg, tmp_path):
    class UserClassifier(pl.FineTuning):
        pass

    create_udg(classifier=UserClassifier(tiny("roberta"), steps=1, device="cpu")).fit(UNLABELLED).save(tmp_path)
    assert type(pl.UDG.load(tmp_path).classifier_) is UserClassifier
    UserClassifier.__name__ = "Renamed"
    with pytest.raises(pl.PromptlabError, match=r"UserClassifier\. Define or import"):
        pl.UDG.load(tmp_path)


def test_inference_subtracts_label_prior():
    class BiasedGenerator:
        def score(self, prompts, words):
            return np.array([[9.0, float("good" in prompt.rpartition("Text:")[2])] for prompt in prompts])

    def predict_labels(texts):
        label_words = {0: "no", 1: "yes"}
        return predict_with_generator(BiasedGenerator(), "Reviews.", label_words, texts, ["bad", "good"], [("good", 1)])

    assert predict_labels(["bad", "good"]).tolist() == [0, 1]
    assert predict_labels(["good", "good"]).tolist() == [1, 1]


def test_numpy_labels_iterators_and_an_exported_file_are_accepted(create_udg, tmp_path):
    udg = create_udg(labels=dict(zip(np.arange(2), LABELS.values())), n_per_class=np.int64(4), seed=3, anneal=False)
    udg.fit(UNLABELLED, real=(iter(["Fine."] * 8), iter([1] * 8))).save(tmp_path)
    assert (udg.classifier_.seed, len(udg.classifier_.losses_)) == (3, 4)
    udg.export(tmp_path / "rows.csv")
    assert udg.fit_generated(pl.read_table(tmp_path / "rows.csv")).classes_.tolist() == [0, 1]
