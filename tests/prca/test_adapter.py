import math
import random
from pathlib import Path

import pytest
import torch

import promptlab as pl
from promptlab.core import paths
from promptlab.core.devices import choose_device
from promptlab.generation.base import IncompleteError
from promptlab.prca import validate_examples
from promptlab.prca.rollout import generate_episodes

pytestmark = pytest.mark.filterwarnings("ignore:Stage 2 did no better")


@pytest.mark.parametrize("options", [{"copy": False}, {"point": False}, {"point": False, "abbreviate": True}], ids=str)
def test_stage_1_learns_to_generate_the_evidence(create_adapter, examples, sentences, options):
    adapter = create_adapter("bart", **options)
    adapter.fit_extraction(examples, examples, sentences=1, epochs=20, learning_rate=5e-3)
    assert set(adapter.run_policy(examples)) == {sentences[0]}


@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_stage_1_learns_to_point_and_the_ranker_fills_the_budget(create_adapter, sentences, kind):
    examples = [{"question": "Is bread warm in rain?", "passages": sentences, "answers": ["night"]}] * 8
    adapter = create_adapter(kind).fit_extraction(examples, epochs=30, learning_rate=5e-3)
    inputs = adapter.processor.prepare_inputs(validate_examples(examples[:1]))
    (episode,) = generate_episodes(adapter.policy, adapter.processor, inputs, 64)
    assert adapter.tokenizer.decode(episode.token_ids, skip_special_tokens=True).strip() == "night."
    assert episode.context.text == "\n\n".join(sentences)
    max_tokens = sum(adapter.count_tokens([f" {sentence}" for sentence in sentences[2:]]))
    assert adapter.compress([examples[0]["question"]], [sentences], max_tokens) == [
        "Owls hunt at night.\n\nBread is warm."
    ]


@pytest.mark.parametrize("options", [{}, {"method": "ppo"}, {"method": "ppo", "shares": False}], ids=str)
def test_stage_2_finds_the_best_context(create_adapter, examples, sentences, answer_first_word, options):
    adapter = create_adapter()
    examples = [example | {"passages": sentences, "answers": ["owls"]} for example in examples]
    assert sum(context.startswith("Owls") for context in adapter.run_policy(examples, 12)) < len(examples) / 2
    adapter.fit_reward(examples, answer_first_word, examples, epochs=10, learning_rate=3e-3, max_tokens=12, **options)
    assert adapter.evaluate(examples, answer_first_word, 12).loc["adapted", "EM"] == 1


def test_stage_2_never_returns_weights_that_are_worse_on_dev(create_adapter, examples, answer_first_word):
    adapter = create_adapter().fit_extraction(examples, sentences=1, epochs=10, learning_rate=5e-3)
    expected = {name: weight.clone() for name, weight in adapter.weights.items()}
    mislabelled = [example | {"answers": ["rain"]} for example in examples]
    with pytest.warns(UserWarning, match="left as it was"):
        adapter.fit_reward(mislabelled, answer_first_word, examples, learning_rate=0.1, max_tokens=12)
    torch.testing.assert_close(adapter.weights, expected, rtol=0, atol=0)


def test_a_nonfinite_gradient_stops_stage_2_and_restores_the_weights(create_adapter, examples, answer_first_word):
    adapter = create_adapter()
    expected = {name: weight.clone() for name, weight in adapter.weights.items()}
    with pytest.raises(pl.PromptlabError, match="not finite"):
        adapter.fit_reward(examples, answer_first_word, learning_rate=1e30)
    torch.testing.assert_close(adapter.weights, expected, rtol=0, atol=0)


@pytest.mark.parametrize("epochs", [1, 3])
def test_epochs_sets_the_number_of_steps(create_adapter, examples, answer_first_word, epochs):
    adapter = create_adapter().fit_extraction(examples[:7], examples[:2], epochs=epochs, batch_size=3)
    adapter.fit_reward(examples[:7], answer_first_word, examples[:2], epochs=epochs, batch_size=3)
    assert len(adapter.log["extraction"]) == adapter.log["reward"][-1]["step"] == epochs * math.ceil(7 / 3)


def test_max_tokens_and_targets_may_exceed_the_window(create_adapter, sentences):
    target = " ".join(f"Box {number}." for number in range(10))
    examples = [{"question": "Why?", "passages": sentences, "answers": ["box"], "target": target}]
    adapter = create_adapter("bart", copy=False, window=32).fit_extraction(examples, epochs=120, learning_rate=5e-3)
    assert adapter.count_tokens([target])[0] > 34
    assert adapter.run_policy(examples, max_tokens=10_000) == [target]


@pytest.mark.parametrize("method", ["group", "ppo"])
def test_a_refused_prompt_costs_its_question_and_is_no_reward_of_0(create_adapter, examples, method):
    def generate(prompts):
        texts = ["" if examples[0]["question"] in prompt else "gold" for prompt in prompts]
        if "" in texts:
            raise IncompleteError("A reply had no text.", texts)
        return texts

    adapter = create_adapter().fit_reward(examples[:8], generate, examples[:4], method=method, max_tokens=24)
    assert adapter.log["reward"][0]["dev"] == adapter.log["reward"][1]["reward"] == 1
    adapter.fit_reward(examples[:3], generate, examples[4:8], method=method, batch_size=1)  # a step of it alone
    assert sorted(metrics.get("reward", -1) for metrics in adapter.log["reward"][1:]) == [-1, 1, 1]
    with pytest.warns(UserWarning, match="refused 1 of 4"):
        assert adapter.evaluate(examples[:4], generate)["F1"].tolist() == [1, 1, 1]
    with pytest.raises(IncompleteError):
        adapter.fit_reward(examples[:8], generate, examples[:1], method=method)
    assert not list(paths.USER_CACHE.glob("*/*"))


@pytest.mark.parametrize("point", [True, False])
def test_random_targets_need_no_answers_and_ignore_them(create_adapter, examples, point):
    unanswered = [{"question": example["question"], "passages": example["passages"]} for example in examples]
    late_answers = [example | {"answers": ["here", "night", "warm", "fell"]} for example in examples]
    logs = [
        create_adapter(point=point).fit_extraction(rows, targets="random").log for rows in (unanswered, late_answers)
    ]
    assert logs[0] == logs[1] != create_adapter(point=point).fit_extraction(late_answers, sentences=1).log


def test_an_adapter_that_stage_2_left_untrained_still_returns_the_rankers_sentences(
    create_adapter, examples, sentences
):
    adapter = create_adapter().fit_reward(examples, lambda prompts: ["no"] * len(prompts))
    questions = ["Where is gold kept?", "What fell?", "Which owls hunt?", "What is warm?"]
    contexts = adapter.compress(questions, [sentences] * 4, 12)
    assert all(sentence[:8] in context for sentence, context in zip(sentences, contexts))


def test_evaluate_reports_how_often_the_answer_is_kept_and_contained(create_adapter, sentences):
    examples = [{"question": "What fell?", "passages": sentences, "answers": [answer]} for answer in ("rain", "owls")]
    table = create_adapter().evaluate(examples, lambda prompts: ["It was rain"] * len(prompts), max_tokens=12)
    assert table["answer kept"].to_dict() == {"raw passages": 1, "ranked sentences": 0.5, "adapted": 0.5}
    assert table.loc["adapted", ["EM", "containment"]].tolist() == [0, 0.5]


def test_two_generators_give_their_mean_reward(create_adapter, examples):
    generators = [lambda prompts: ["gold"] * len(prompts), lambda prompts: ["no"] * len(prompts)]
    log = create_adapter().fit_reward(examples, generators).log["reward"]
    assert {metrics["reward"] for metrics in log[1:]} == {0.5}


@pytest.mark.parametrize(("copy", "is_trained"), [(True, True), (False, True), (True, False)])
def test_compress_keeps_to_max_tokens_whatever_the_batch(create_adapter, sentences, shape_mode, copy, is_trained):
    adapter = create_adapter(copy=copy)
    adapter.is_trained = is_trained
    rng = random.Random(0)
    pool = [*sentences, "東京は大きい。", "A </s> typed.", "naïve " * 300, "Rain fell. Rain", "?"]
    passage_lists = [rng.sample(pool, rng.randint(0, 4)) for _ in range(12)]
    for max_tokens in (1, 7, 30):
        contexts = adapter.compress(["Why?"] * 12, passage_lists, max_tokens)
        assert max(adapter.count_tokens(contexts)) <= max_tokens
    assert contexts == [adapter.compress(["Why?"], [passages], 30)[0] for passages in passage_lists]
    assert adapter.compress(["Why?"], [[]]) == [""]
    assert adapter.compress([], []) == []


def test_a_sentence_far_beyond_the_window_is_considered(create_adapter):
    passage = " ".join(f"Filler number {i} says little." for i in range(500)) + " The gold is in the attic."
    examples = validate_examples([{"question": "Where is gold?", "passages": [passage]}], answered=False)
    (item,) = create_adapter(window=64).processor.prepare_inputs(examples)
    assert len(item.input_ids) <= 64
    assert "The gold is in the attic." in item.sentences


def test_examples_with_no_choice_or_no_passages_can_be_trained_on(create_adapter, sentences, answer_first_word):
    examples = [{"question": f"Box {i}?", "passages": sentences[: min(i, 1)], "answers": ["gold"]} for i in range(4)]
    adapter = create_adapter(point=False).fit_extraction(examples)
    adapter.fit_reward(examples, answer_first_word, examples, method="ppo", batch_size=1)
    assert adapter.compress(["Box?"], [sentences[:1]]) == sentences[:1]


@pytest.mark.parametrize("device", ["cpu", "cuda", "mps"])
def test_both_stages_and_saving_on_each_device(create_adapter, examples, answer_first_word, tmp_path, device):
    if device not in ("cpu", choose_device().type):
        pytest.skip(f"no {device} device")
    adapter = create_adapter("bart", device=device, dtype=None).fit_extraction(examples, learning_rate=0.01)
    adapter.fit_reward(examples, answer_first_word, method="ppo").save(tmp_path)
    loaded = pl.PRCA.load(tmp_path, device=device)
    assert loaded.run_policy(examples) == adapter.run_policy(examples)
    assert loaded.is_trained
    assert loaded.log == adapter.log


@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_both_stages_run_in_bfloat16(create_adapter, examples, answer_first_word, kind):
    adapter = create_adapter(kind, dtype="bfloat16").fit_extraction(examples[:4])
    expected = create_adapter(kind).fit_extraction(examples[:4]).log["extraction"][0]["loss"]
    assert 0 < abs(adapter.log["extraction"][0]["loss"] / expected - 1) < 0.1
    adapter.fit_reward(examples[:4], answer_first_word, method="ppo")
    assert adapter.log["reward"][1]["KL"] == pytest.approx(0, abs=0.05)


def test_an_adapter_of_format_1_opens(tiny):
    adapter = pl.PRCA.load(Path(__file__).parents[1] / "fixtures" / "prca-1", model=tiny("t5"), device="cpu")
    assert adapter.compress(["Box?"], [["Rain fell.", "Gold is here.", "Owls hunt."]], 12) == ["Owls hunt."]
    assert adapter.is_trained
    assert len(adapter.log["extraction"]) == 12


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"question": "Why?", "passages": ["So."]}, "Example 0 needs passages and answers"),
        ({"question": " ", "passages": ["So."], "answers": ["so"]}, "needs a question"),
        ({"question": "Why?", "passages": [3], "answers": ["so"]}, "list of texts"),
        ({"question": "Why?", "passages": ["So."], "answers": ["absent"]}, "No passage holds"),
    ],
)
def test_an_invalid_example_is_refused(create_adapter, record, message):
    with pytest.raises(pl.PromptlabError, match=message):
        create_adapter().fit_extraction([record])


def test_only_the_history_of_a_long_question_is_cut(tiny):
    processor = pl.PRCA(tiny("t5"), window=96, device="cpu").processor

    def read_input(**fields):
        (item,) = processor.prepare_inputs(validate_examples([{"passages": ["Owls hunt."], **fields}], answered=False))
        return processor.tokenizer.decode(item.input_ids)

    question = "Who came? " + "Answer in a few words. " * 3 + "Go."
    assert question in read_input(question=question)
    with_history = read_input(question=question, history=["An earlier turn."] * 6)
    assert question in with_history
    assert "earlier" not in with_history
    with pytest.raises(pl.PromptlabError, match="raise window"):
        read_input(question=question * 4)
