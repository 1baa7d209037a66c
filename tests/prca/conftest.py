import random

import pytest
import torch
import transformers

import promptlab as pl


@pytest.fixture
def create_adapter(tiny):
    return lambda kind="t5", **options: pl.PRCA(tiny(kind), **{"device": "cpu", "dtype": "float32", **options})


@pytest.fixture
def sentences():
    return ["Gold is kept here.", "Rain fell.", "Owls hunt at night.", "Bread is warm."]


@pytest.fixture
def examples(sentences):
    """Examples whose answer is the first word of the first sentence."""
    passage_lists = [random.Random(index).sample(sentences, 3 + index % 2) for index in range(24)]
    return [
        {"question": f"What is in box {index}?", "passages": passages, "answers": ["gold"]}
        for index, passages in enumerate(passage_lists)
        if sentences[0] in passages
    ]


@pytest.fixture
def answer_first_word():
    """A generator that answers with the context's first word."""
    return lambda prompts: [prompt.partition("Context: ")[2].partition(" ")[0] for prompt in prompts]


@pytest.fixture
def create_ranker(tiny, tmp_path):
    """create_ranker(kind, seed) writes a cross-encoder to the same directory, and returns it with the model."""

    def create(kind="bert", seed=0):
        torch.manual_seed(seed)
        model = transformers.AutoModelForSequenceClassification.from_pretrained(tiny(kind), num_labels=1).eval()
        model.save_pretrained(tmp_path / "ranker")
        transformers.AutoTokenizer.from_pretrained(tiny(kind)).save_pretrained(tmp_path / "ranker")
        return tmp_path / "ranker", model

    return create
