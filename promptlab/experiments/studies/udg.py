"""UDG against the other methods that need few labels or none, as studies.

No run is given a validation set: where a method is said to use no labels, not even its checkpoint is chosen with one.
"""

import itertools
import time
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from sklearn.base import clone

from promptlab.classification import Classifier, EmbeddingClassifier, FineTuning
from promptlab.core import paths
from promptlab.data.sources import get_data_origin
from promptlab.data.validation import get_label_words
from promptlab.experiments.profiles import EMBEDDER, Profile
from promptlab.experiments.reproduce import Row, Settings, Study, Trial
from promptlab.experiments.scoring import get_model_revisions, load_trial_task, score_predictions
from promptlab.generation.local import LocalGenerator
from promptlab.udg import UDA, UDG, DefaultClassifier, get_descriptions, predict_untrained, predict_with_generator


class _NewHead(FineTuning):
    AUTO_STEPS = 90  # rounded up to whole epochs, so that every generated example is used


class _Variant(NamedTuple):
    method: str = "UDG"
    classifier: str = "new head"
    real_per_class: int | None = 0  # labelled examples; None means as many as UDG generates
    changes: Mapping[str, Any] = {}  # to UDG's settings


MAIN = {
    "zero-shot": _Variant("infer"),
    "few-shot, 4 a class": _Variant("infer", real_per_class=4),
    "the generator's labels": _Variant("relabel"),
    "UDG without NLA": _Variant(changes={"anneal": False}),
    "UDG": _Variant(),
    "cloze, untrained": _Variant("untrained", "cloze"),
    "UDG, cloze": _Variant(classifier="cloze"),
    "supervised, 16 a class": _Variant("supervised", "few-shot head", 16),
    "UDA, 16 a class": _Variant("UDA", "UDA", 16),
    "supervised, as many rows": _Variant("supervised", real_per_class=None),
    "UDG + as many real rows": _Variant(real_per_class=None),
}
INTENT_VARIANTS = {
    "the generator, zero-shot": _Variant("infer"),
    "the classifier, untrained": _Variant("untrained, UDG's template", "cloze"),
    "UDG": _Variant(classifier="cloze"),
    "label names, embedded": _Variant("label names"),
}
SST2 = {"task": "sst2"}
INTENTS = {  # those of `load_task("banking77", classes=5)`
    "task": "banking77",
    "classes": [
        "exchange_via_app",
        "pending_top_up",
        "supported_cards_and_currencies",
        "top_up_failed",
        "why_verify_identity",
    ],
}
CLASSIFIERS: dict[str, Any] = {
    "new head": partial(_NewHead, batch_size=16, learning_rate=2e-5),
    "few-shot head": FineTuning,
    "UDA": UDA,
    "cloze": DefaultClassifier,
}


def _list_trials(variants: Mapping[str, _Variant], profile: Profile, data: Mapping[str, Any] = SST2) -> list[Trial]:
    size = profile.udg
    data = {"task": "bundled"} if profile.name == "smoke" else data
    task = data["task"]
    steps = {"steps": 1} if profile.name == "smoke" else {}
    descriptions = get_descriptions(task, data.get("classes", []))
    udg = UDG(None, **descriptions, n_per_class=size.n_per_class, max_new_tokens=size.max_new_tokens)
    trials = []
    for seed, (name, variant) in itertools.product(profile.get_seeds(), variants.items()):
        settings = {**data, "n_test": size.n_test, "seed": seed, "source": get_data_origin()}
        settings |= {
            "method": variant.method,
            "real": variant.real_per_class,
            "model": size.generator,
            "udg": udg.get_params() | dict(variant.changes) | {"seed": seed},
            "class": variant.classifier,
            "classifier": CLASSIFIERS[variant.classifier](size.classifier).get_params() | {"seed": seed} | steps,
        }
        trials.append(Trial(name, task, settings))
    return trials


def _identify_inputs(settings: Settings) -> list[object]:
    return [load_trial_task(settings).fingerprint, *map(get_model_revisions, [settings, settings["classifier"]])]


def _measure(settings: Settings) -> Row:
    """Generated texts are kept in the user's cache, so the runs of one seed share them."""
    task = load_trial_task(settings)
    texts = task.train["text"]
    test_texts = task.test["text"]
    classes = sorted(settings["udg"]["labels"])
    per_class = settings["udg"]["n_per_class"]
    real = task.train.groupby("label").head(per_class if settings["real"] is None else min(per_class, settings["real"]))
    unlabelled = texts.head(per_class * len(classes))
    generator = LocalGenerator(settings["model"], cache=paths.USER_CACHE / "studies")
    predict_in_context = partial(
        predict_with_generator, generator, settings["udg"]["task"], get_label_words(classes, None)
    )
    classifier: Classifier = CLASSIFIERS[settings["class"]](settings["classifier"]["model"])
    classifier.set_params(**settings["classifier"])
    udg = UDG(**settings["udg"] | {"generator": generator, "classifier": classifier})
    status_counts = {}
    start_time = time.monotonic()
    match settings["method"]:
        case "infer":
            predictions = predict_in_context(test_texts, texts, zip(real["text"], real["label"]))
        case "relabel":
            predictions = classifier.fit(unlabelled, predict_in_context(unlabelled, texts)).predict(test_texts)
        case "untrained":
            predictions = predict_untrained(classifier, classes, test_texts, texts)
        case "untrained, UDG's template":
            untrained = udg.set_params(classifier=clone(classifier).set_params(steps=0)).fit(texts).classifier_
            classifier.set_params(template=untrained.metadata_["template"])
            predictions = predict_untrained(classifier, classes, test_texts, texts)
        case "label names":
            words = get_label_words(classes, None)
            predictions = EmbeddingClassifier(EMBEDDER).fit(words.values(), words.keys()).predict(test_texts)
        case "supervised":
            predictions = classifier.fit(real["text"], real["label"]).predict(test_texts)
        case "UDA":
            classifier.set_params(unlabelled=list(unlabelled))
            predictions = classifier.fit(real["text"], real["label"]).predict(test_texts)
        case _:
            generated = udg.generate(texts)
            start_time = time.monotonic()  # generation is not timed, since only a seed's first run pays for it
            predictions = udg.fit_generated(generated, real=real if len(real) else None).predict(test_texts)
            status_counts = udg.rows_["status"].value_counts().to_dict()
    return score_predictions(task, predictions) | {
        "training_seconds": round(time.monotonic() - start_time, 1),
        "real_labels": len(real),
        "rows": status_counts,
    }


def _build_subset_variant(profile: Profile, divisor: int, **changes: Any) -> _Variant:
    """Use the default classifier, which takes about as many steps on a subset as on all the examples."""
    return _Variant(classifier="cloze", changes={"n_per_class": max(2, profile.udg.n_per_class // divisor), **changes})


def _list_amount_trials(profile: Profile) -> list[Trial]:
    variants = [_build_subset_variant(profile, divisor) for divisor in (10, 3, 1)]
    return _list_trials({f"{variant.changes['n_per_class']} a class": variant for variant in variants}, profile)


def _list_k_trials(profile: Profile) -> list[Trial]:
    return _list_trials({f"K = {k}": _build_subset_variant(profile, 3, k=k) for k in (0, 4, 32)}, profile)


def _list_intent_trials(profile: Profile) -> list[Trial]:
    """Notebook 10's experiment, with as many generated texts."""
    changes = {"n_per_class": profile.udg.count_notebook_texts(len(INTENTS["classes"]))}
    variants = {name: variant._replace(changes=changes) for name, variant in INTENT_VARIANTS.items()}
    return _list_trials(variants, profile, INTENTS)


STUDIES = {
    "udg-intents": Study(_list_intent_trials, _measure, _identify_inputs),
    "udg-main": Study(partial(_list_trials, MAIN), _measure, _identify_inputs),
    "udg-amount": Study(_list_amount_trials, _measure, _identify_inputs),
    "udg-k": Study(_list_k_trials, _measure, _identify_inputs),
}
