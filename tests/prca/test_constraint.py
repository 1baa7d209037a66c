import itertools
import random

import pytest
import torch

from promptlab.prca import build_target, validate_examples
from promptlab.prca.constraint import count_identifying_tokens, find_prefix_free
from promptlab.prca.rollout import generate_episodes

CPU = torch.device("cpu")
OVERLAPPING = ["Then Rain fell.", "Rain fell. at night.", "Gold", "is kept", "at night.", "東京は大きい。"]


def sample_inputs(processor, sentences, count):
    rng = random.Random(0)
    records = [
        {"question": "Why?", "passages": rng.sample(sentences + OVERLAPPING, 5), "answers": [answer]}
        for answer in rng.choices(["fell", "night"], k=count)
    ]
    return processor.prepare_inputs(validate_examples(records))


def test_find_prefix_free_keeps_the_longer_sequence_and_the_first_duplicate():
    assert find_prefix_free([[2], [3, 4], [], [2, 5], [3, 4], [4]]) == [1, 3, 5]


def test_count_identifying_tokens():
    assert count_identifying_tokens([[1, 2, 3, 9], [7, 2], [1, 4, 4], [1, 2, 5]]) == [3, 1, 2, 3]


@pytest.mark.parametrize(("point", "abbreviate"), [(True, False), (False, False), (False, True)])
@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_any_allowed_sequence_selects_distinct_sentences_within_the_budget(
    create_adapter, sentences, kind, point, abbreviate
):
    processor = create_adapter(kind, point=point, abbreviate=abbreviate).processor
    inputs = sample_inputs(processor, sentences, 100)
    constraint = processor.create_constraint(inputs, 24, CPU)
    rng = random.Random(0)
    generated = [[] for _ in inputs]
    for _ in range(80):  # any subset of the requests, in any order, including finished ones
        indices = rng.sample(range(100), 80)
        allowed_ids = constraint.get_allowed_ids(torch.tensor(indices)).tolist()
        token_ids = [rng.choice(sorted(set(ids))) for ids in allowed_ids]
        constraint.advance(torch.tensor(indices), torch.tensor(token_ids))
        for index, token_id in zip(indices, token_ids):
            generated[index].append(token_id)

    selections = constraint.get_selected_sentences()
    assert max(map(len, selections)) > 2
    for item, token_ids, selected in zip(inputs, generated, selections):
        end = token_ids.index(processor.end_id)
        assert set(token_ids[end:]) == {processor.end_id}
        assert len(set(selected)) == len(selected) > 0
        spans = [item.token_ranges[index] for index in selected]
        assert len(spans) == 1 or sum(map(len, spans)) <= 24
        suffixes = [[item.input_ids[start : span.stop] for start in (span if point else span[:1])] for span in spans]
        if abbreviate:
            counts = count_identifying_tokens([item.input_ids[span.start : span.stop] for span in item.token_ranges])
            suffixes = [[sentence[: counts[index]]] for (sentence,), index in zip(suffixes, selected)]
        assert token_ids[:end] in (sum(parts, processor.prefix_ids) for parts in itertools.product(*suffixes))


@pytest.mark.parametrize("options", [{}, {"point": False, "abbreviate": True}], ids=str)
@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_any_input_sentence_can_be_a_target(create_adapter, sentences, kind, options):
    adapter = create_adapter(kind, **options)
    rng = random.Random(0)
    inputs = sample_inputs(adapter.processor, sentences, 40)
    targets = [build_target(adapter.processor, item, rng.sample(range(len(item.token_ranges)), 2)) for item in inputs]
    constraint = adapter.processor.create_constraint(inputs, 512, CPU)
    batch = adapter.processor.collate(targets)
    for labels in batch["labels"].T:
        assert (constraint.get_allowed_ids(torch.arange(40)) == labels[:, None]).any(1)[labels >= 0].all()
        constraint.advance(torch.arange(40), labels)
    assert adapter.policy(batch)[0].isfinite().all()


@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_forced_tokens_skip_the_decoder_on_a_cpu(create_adapter, examples, kind):
    adapter = create_adapter(kind, point=False)
    inputs = adapter.processor.prepare_inputs(validate_examples(examples[:1]))
    calls = []
    adapter.model.get_decoder().get_input_embeddings().register_forward_hook(lambda *_: calls.append(None))
    encoder_output = adapter.policy.encode(adapter.processor.collate_inputs(inputs))
    calls.clear()
    (episode,) = generate_episodes(adapter.policy, adapter.processor, inputs, 40, ["a"], encoder_output)
    choice_count = adapter.processor.collate([episode], 40)["action_mask"].sum()
    assert choice_count <= len(calls) <= choice_count + 2
    assert len(calls) < len(episode.token_ids) / 2
