import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers

from promptlab.prca import rank_with_bm25, select_target_sentences, validate_examples
from promptlab.prca.retrieval import BM25, CrossEncoder


@pytest.mark.parametrize("kind", ["bert", "roberta"])
def test_cross_encoder_gives_the_reference_scores_whatever_came_before(create_ranker, sentences, kind):
    directory, model = create_ranker(kind)
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    ranker = CrossEncoder(directory, "cpu")
    texts = [f"{sentence} {'No. ' * count}" for count in range(6) for sentence in sentences]
    questions = ["Gold?", "Gold?", "Who hunts?", "?"]
    all_sentences = [texts[:3], texts + texts[:1], texts[:3], []]
    for count in (1, 4):
        for question, group, scores in zip(questions, all_sentences, ranker(questions[:count], all_sentences[:count])):
            with torch.no_grad():
                expected = [model(**tokenizer(question, text, return_tensors="pt")).logits.item() for text in group]
            assert scores.tolist() == pytest.approx(expected, abs=1e-4)


def test_all_questions_are_ranked_in_one_call_and_no_pair_twice(create_adapter, create_ranker, examples, monkeypatch):
    adapter = create_adapter(ranker=create_ranker()[0])
    calls = []
    reranker = adapter.processor.ranker.reranker
    monkeypatch.setattr(reranker, "score_pairs", lambda pairs: calls.append(pairs) or np.zeros(len(pairs)))
    adapter.fit_extraction(examples[:8])
    assert calls == [[(example["question"], text) for example in examples[:8] for text in example["passages"]]]


def test_a_document_that_shares_no_term_is_never_retrieved():
    documents = ["Owls hunt at night.", "Rain fell.", "นกฮูกล่าเหยื่อตอนกลางคืน", "東京は大きい。"]
    results = BM25(iter(documents)).search(["Who bakes bread?", "When do owls hunt?", "นกฮูกล่าเมื่อไร", "東京"], k=3)
    assert results == [[], documents[:1], documents[2:3], documents[3:]]


def test_target_selection():
    sentences = ['Dr. J. Ames said "No."', "Then he left, e.g. by bus.", "Gold rose 3.5%.", "好。", "对！"]
    (example,) = validate_examples([{"question": "What rose?", "passages": [], "answers": ["bus"]}])
    (scores,) = rank_with_bm25([example.question], [sentences])
    assert select_target_sentences(example, sentences, scores, 2) == [1, 2]
    assert select_target_sentences(example._replace(supporting=[sentences[0]]), sentences, scores) == [0]
    assert select_target_sentences(example._replace(answers=["absent"]), sentences, scores, 2) == []


@pytest.mark.slow
def test_importing_bm25s_keeps_jax_from_preallocating_and_changes_no_global_state(tmp_path):
    """bm25s calls JAX as it is imported. This stub prints the setting that JAX would read."""
    (tmp_path / "jax").mkdir()
    (tmp_path / "jax" / "__init__.py").touch()
    print_setting = "print(os.environ.get('XLA_PYTHON_CLIENT_PREALLOCATE'))"
    (tmp_path / "jax" / "lax.py").write_text(f"import os\ndef top_k(*_): {print_setting}", encoding="utf-8")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("XLA_")}
    program = (
        f"import logging, os, sys; sys.path.insert(0, {str(tmp_path)!r}); import promptlab.prca.retrieval; "
        f"{print_setting}; print(logging.getLogger('bm25s').level)"
    )
    output = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert output.split() == ["false", "None", "0"]
