"""Baselines for UDG that train nothing: the generator or the untrained cloze classifier labels the texts."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice

import numpy as np
from sklearn.base import clone

from promptlab.classification.cloze import GENERAL_TEMPLATES, ManualPrompt
from promptlab.data.validation import Label, validate_texts
from promptlab.generation.local import LocalGenerator
from promptlab.udg.filtering import shorten_text

MAX_DEMONSTRATION_CHARACTERS = 300
MAX_TEXT_CHARACTERS = 1_000
MAX_PRIOR_TEXTS = 200


def predict_with_generator(
    generator: LocalGenerator,
    task: str,
    label_words: Mapping[Label, str],
    texts: Iterable[str],
    unlabelled: Iterable[str],
    demonstrations: Iterable[tuple[str, Label]] = (),
) -> np.ndarray:
    """Return zero-shot or few-shot labels: the class whose word is likeliest to come next, minus its label prior.

    Args:
        generator: The language model.
        task: What the texts are.
        label_words: The word of each label.
        texts: The texts to label. The prompt holds the first 1,000 characters of each.
        unlabelled: Texts on which each word's mean score, its prior, is measured. A small model favours one word.
        demonstrations: (text, label) examples for in-context learning.
    """
    prefix = f"{task} The label is {' or '.join(label_words.values())}.\n\n"
    for text, label in demonstrations:
        prefix += f"Text: {shorten_text(text, MAX_DEMONSTRATION_CHARACTERS)}\nLabel: {label_words[label]}\n\n"

    def score_texts(inputs: Iterable[str]) -> np.ndarray:
        shortened = (shorten_text(text, MAX_TEXT_CHARACTERS) for (text,) in validate_texts(inputs, 1))
        prompts = [f"{prefix}Text: {text}\nLabel:" for text in shortened]
        return generator.score(prompts, list(label_words.values()))

    label_prior = score_texts(islice(unlabelled, MAX_PRIOR_TEXTS)).mean(0)
    return np.array(list(label_words))[(score_texts(texts) - label_prior).argmax(1)]


def predict_untrained(
    classifier: ManualPrompt, classes: Sequence[Label], texts: Iterable[str], unlabelled: Iterable[str]
) -> np.ndarray:
    """Return a cloze classifier's labels before any training, with each label's prior subtracted.

    Args:
        classifier: An unfitted cloze classifier, which is cloned. Without a template it gets "{text} It was [MASK]."
        classes: The labels.
        texts: The texts to label.
        unlabelled: Texts on which the priors are measured.
    """
    template = classifier.template or GENERAL_TEMPLATES[1][0]
    untrained = clone(classifier).set_params(steps=0, epochs=None, template=template)
    untrained.fit(map(str, classes), classes)
    label_prior = np.log(untrained.predict_proba(islice(unlabelled, MAX_PRIOR_TEXTS))).mean(0)
    return untrained.classes_[(np.log(untrained.predict_proba(texts)) - label_prior).argmax(1)]
