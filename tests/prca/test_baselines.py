import pytest

import promptlab as pl
from promptlab.generation.base import IncompleteError
from promptlab.prca import baselines, rank_with_bm25, validate_examples


def test_summaries_that_keep_the_answer_become_targets(create_adapter, examples):
    def summarize(_):
        raise IncompleteError("A reply had no text.", ["It is gold.", "No idea.", "It is gold.", ""])

    summarized = baselines.add_summary_targets(validate_examples(examples[:4]), summarize, 8)
    assert [example.target for example in summarized] == ["It is gold."] * 2
    adapter = create_adapter("bart", copy=False).fit_extraction(summarized, epochs=60, learning_rate=5e-3)
    assert adapter.compress([summarized[0].question], [summarized[0].passages], 24) == ["It is gold."]
    with pytest.raises(pl.PromptlabError, match="copy=False"):
        create_adapter().fit_extraction(summarized)


def test_baselines_keep_to_the_budget_and_do_not_hallucinate(create_adapter, sentences):
    adapter = create_adapter()
    examples = validate_examples([{"question": "When do owls hunt?", "passages": sentences, "answers": ["rain"]}])
    (max_tokens,) = adapter.count_tokens(sentences[2:3])
    ranked = baselines.select_top_sentences(examples, rank_with_bm25, adapter.tokenizer, max_tokens)
    truncated = baselines.truncate_passages(examples, adapter.tokenizer, max_tokens)
    assert ranked == [sentences[2]]
    assert baselines.select_gold_sentences(examples) == [sentences[1]]
    assert truncated[0].startswith(sentences[0])
    assert adapter.count_tokens(truncated) <= [max_tokens]
    texts = [*ranked, *truncated, "Bread is warm. Owls hu", "", "Bread is cold. Rain fell."]
    assert [baselines.has_hallucination(examples[0], text) for text in texts] == [False] * 4 + [True]
    example = examples[0]._replace(passages=["Owls hunt by night.[3]", "A title", "It rains in Plan B.", "eBay grew."])
    assert not baselines.has_hallucination(example, "eBay grew. It rains in Plan B. A title Owls hunt by night.[3]")
    assert baselines.has_hallucination(example, "It rains in Plan B. Owls hunt by day. A title")
    example = example._replace(passages=["| Plan | Price |\n|---|---|\n| Basic | 5 |\n| Team | 12 |"])
    assert not baselines.has_hallucination(example, "| Plan | Price |\n| Team | 12 |")
