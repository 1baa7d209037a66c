import random
import textwrap

import pytest

import promptlab as pl
from promptlab.prca.segmentation import Span, segment_passage_lists, segment_passages, segment_text

TABLE = "| Plan | Price |\n|---|---|\n| Basic | 5 |\n| Team | 12 |\n| Enterprise | 40 |"
FUNCTION = (
    "def is_valid(x):\n    if x is None:\n        return False\n    if x < 0:\n        return False\n    return True"
)
FRAGMENTS = [
    *[
        "Owls hunt.",
        "It cost approx. 4 dollars.",
        "東京は大きい。",
        "word " * 100,
        "x" * 450,
        '"',
        "`",
        "# ",
        "- ",
        "1. ",
        "> ",
    ],
    *[TABLE, FUNCTION, "```", "```python", "<div>", "[a]: b", "---", "\x00", "\u2028", "\x0c", "\xa0", "😀"],
    *[" ", "    ", "\t", "\n", "\n", "\n\n", "\n\n", "\r\n", "\r"],
]


def generate_text(rng):
    return "".join(rng.choices(FRAGMENTS, k=rng.randint(0, 14)))


@pytest.mark.parametrize(
    "sentences",
    [
        ["The bakery was opened by Mrs. Hale.", "Prof. Ames came on Jan. 5 with her.", "See Fig. 3 for the oven."],
        ["It cost approx. 40 dollars.", 'Dr. J. Ames said "No."', "Then he left, e.g. by bus."],
        ["Call `a.b()` first.", "`c` is Ann's.", "It is done."],
        ["The '90s had approx. forty.", "Owls hunt.", "The dogs' bowls are full."],
        ["it is old.", "ada built it."],
        ["好。", "对！"],
        ["यह घर है।", "वह आया।"],
        ["هل أنت هنا؟", "نعم أنا هنا."],
        ["Он жил в г. Москва.", "Потом он уехал."],
        ["ሰላም ነው።", "ደህና ነኝ።"],
    ],
    ids=lambda sentences: ascii(sentences[0][:12]),
)
@pytest.mark.parametrize("width", [20, 1000])
def test_sentences_are_split_in_any_script_however_the_lines_wrap(sentences, width):
    assert list(segment_passages([textwrap.fill(" ".join(sentences), width)])) == sentences


def test_an_indented_block_is_code_unless_it_is_prose():
    assert list(segment_passages(["    Owls hunt at\n    night. Rain fell."])) == ["Owls hunt at night.", "Rain fell."]
    assert list(segment_passages(["    x = 1  # One. Not two.\n    y = 2"])) == ["x = 1 # One. Not two. y = 2"]


@pytest.mark.parametrize("fence", ["", "```"])
def test_a_block_over_the_budget_keeps_the_line_that_matches(create_adapter, fence):
    block = "\n".join([fence, *(f"person {i} extension {100 + i}" for i in range(40)), fence])
    (context,) = create_adapter().compress(["Who is person 14?"], [[block]], 40)
    assert "person 14 extension 114" in context.splitlines()


def test_markdown_blocks_are_units():
    text = f"# Prices\n1. Pick a plan.\n2. Pay for it.\n\n{TABLE}\n\n```python\n{FUNCTION}\n```\n"
    assert ["\n".join(text[start:end] for start, end in segment.ranges) for segment in segment_text(text)] == [
        "# Prices",
        "1. Pick a plan.",
        "2. Pay for it.",
        *(f"| Plan | Price |\n{row}" for row in TABLE.splitlines()[2:]),
        f"```python\n{FUNCTION}\n```",
    ]


def test_a_long_code_block_is_split_at_line_ends_and_each_part_is_fenced():
    parts = list(segment_passages(["```\n" + "".join(f"value_{i} = {i}\n" for i in range(100)) + "```"]))
    assert len(parts) > 2
    assert all(part.startswith("``` value_") and part.endswith(" ```") for part in parts)


def test_sentences_are_whole_across_the_splitters_windows():
    sentences = [f"Owl number {i} hunts at night." for i in range(1000)]
    assert list(segment_passages([" ".join(sentences)])) == sentences


def test_segments_cover_every_character_but_whitespace():
    rng = random.Random(0)
    for text in (generate_text(rng) for _ in range(500)):
        ranges = [item for segment in segment_text(text, keep_delimiter_rows=True) for item in segment.ranges]
        covered = {offset for start, end in ranges for offset in range(start, end)}
        assert all(character.isspace() for offset, character in enumerate(text) if offset not in covered), repr(text)


@pytest.mark.parametrize("is_trained", [False, True])
@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_a_context_is_its_spans_in_source_order_within_the_budget(create_adapter, kind, is_trained):
    adapter = create_adapter(kind)
    adapter.is_trained = is_trained
    rng = random.Random(1)
    all_passages = [[generate_text(rng) for _ in range(3)] for _ in range(20)]
    for max_tokens in (3, 60):
        contexts = adapter.compress(["Which plan do owls hunt?"] * 20, all_passages, max_tokens)
        all_spans = adapter.select_spans(["Which plan do owls hunt?"] * 20, all_passages, max_tokens)
        assert max(adapter.count_tokens(contexts)) <= max_tokens
        assert sum(map(bool, all_spans)) > 15
        for context, spans, passages in zip(contexts, all_spans, all_passages):
            assert spans == sorted(spans)
            assert context.split() == [word for i, start, end in spans for word in passages[i][start:end].split()]


@pytest.mark.parametrize("copy", [True, False])
def test_passages_that_fit_come_back_unchanged(create_adapter, copy):
    adapter = create_adapter(copy=copy)
    adapter.is_trained = True
    steps = "First back up the data. Then stop the server. Finally delete the old database."
    assert adapter.compress(["When to stop?"] * 2, [[steps, "", TABLE], [f"  {FUNCTION}\n"]], 300) == [
        f"{steps}\n\n{TABLE}",
        f"  {FUNCTION}\n",
    ]


def test_a_table_row_comes_with_its_header_and_code_with_its_lines(create_adapter):
    adapter = create_adapter()
    passages = ["", f"\nSome words come first.\n\n{TABLE}\n\n```\n{FUNCTION}\n```"]
    for question, expected in [("Team?", "| Plan | Price |\n| Team | 12 |"), ("is_valid?", f"```\n{FUNCTION}\n```")]:
        (max_tokens,) = adapter.count_tokens([expected])
        assert adapter.compress([question], [passages], max_tokens) == [expected]
    with pytest.raises(pl.PromptlabError, match="copy=False"):
        create_adapter(copy=False).select_spans(["Team?"], [passages])


def test_a_shared_passage_has_its_index_in_each_list():
    first, second = segment_passage_lists([["Owls hunt.", "Rain fell."], ["Rain fell."]])
    assert first == {"Owls hunt.": [Span(0, 0, 10)], "Rain fell.": [Span(1, 0, 10)]}
    assert second == {"Rain fell.": [Span(0, 0, 10)]}
