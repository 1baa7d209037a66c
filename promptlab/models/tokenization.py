"""Turning users' texts and label words into token ids."""

from collections.abc import Hashable, Mapping, Sequence
from typing import TypeVar

from transformers import PreTrainedTokenizerBase

from promptlab.core.errors import PromptlabError

MAX_UNKNOWN_FRACTION = 0.25
_AS_TEXT = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}

Label = TypeVar("Label", bound=Hashable)


def tokenize(tokenizer: PreTrainedTokenizerBase, texts: Sequence[str]) -> list[list[int]]:
    """Return token ids with no special tokens. A "[MASK]" or "</s>" that someone typed stays text.

    Args:
        tokenizer: The model's tokenizer.
        texts: The texts.
    """
    return tokenizer(list(texts), return_attention_mask=False, **_AS_TEXT)["input_ids"] if len(texts) else []


def allocate_tokens(lengths: Sequence[int], max_tokens: int) -> list[int]:
    """Return how many tokens each of one or two texts may keep. The longer one is shortened first.

    Args:
        lengths: The texts' lengths.
        max_tokens: The limit for both together.
    """
    if len(lengths) == 1:
        return [min(lengths[0], max_tokens)]
    first = min(lengths[0], max(max_tokens - lengths[1], max_tokens // 2))
    return [first, min(lengths[1], max_tokens - first)]


def check_script(tokenizer: PreTrainedTokenizerBase, texts: Sequence[str]) -> None:
    """Refuse any text whose letters the model would see largely as its unknown token, as T5 sees Chinese.

    Args:
        tokenizer: The model's tokenizer.
        texts: The texts.
    """
    candidates = list(dict.fromkeys(text for text in texts if not text.isascii()))
    for text, token_ids in zip(candidates, tokenize(tokenizer, candidates)):
        if tokenizer.unk_token_id not in token_ids:
            continue
        offsets = tokenizer(text, return_offsets_mapping=True, **_AS_TEXT)["offset_mapping"]
        if compute_unknown_fraction(text, token_ids, offsets, tokenizer.unk_token_id) > MAX_UNKNOWN_FRACTION:
            raise PromptlabError(
                f"The model has no tokens for much of the text {text[:40]!r}. Choose a multilingual one, such as "
                "XLM-R or mT5, or leave that text out."
            )


def compute_unknown_fraction(
    text: str, token_ids: Sequence[int], offsets: Sequence[tuple[int, int]], unknown_id: int | None
) -> float:
    """Return the fraction of a text's letters that became the unknown token.

    Args:
        text: The text.
        token_ids: Its tokens.
        offsets: Each token's range of characters.
        unknown_id: The unknown token, if the tokenizer has one.
    """
    unknown = "".join(text[start:end] for token_id, (start, end) in zip(token_ids, offsets) if token_id == unknown_id)
    return sum(map(str.isalpha, unknown)) / max(1, sum(map(str.isalpha, text)))


def get_special_tokens(tokenizer: PreTrainedTokenizerBase) -> tuple[list[int], list[int]]:
    """Return the special token ids that the tokenizer puts before a text, and those after it.

    Args:
        tokenizer: The model's tokenizer.
    """
    text_ids = tokenize(tokenizer, ["a"])[0]
    all_ids = tokenizer("a")["input_ids"]
    start = all_ids.index(text_ids[0])
    return all_ids[:start], all_ids[start + len(text_ids) :]


def truncate_text(tokenizer: PreTrainedTokenizerBase, text: str, max_tokens: int) -> str:
    """Return the start of a text. A cut can change the last tokens, so they are counted again.

    Args:
        tokenizer: The model's tokenizer.
        text: The text.
        max_tokens: The most tokens to keep.
    """
    text = text.strip()
    while True:
        spans = tokenizer(text, return_offsets_mapping=True, **_AS_TEXT)["offset_mapping"]
        if len(spans) <= max_tokens:
            return text
        text = text[: min(spans[max_tokens][0], len(text) - 1)].rstrip()


def tokenize_label_words(
    tokenizer: PreTrainedTokenizerBase, words: Mapping[Label, str], prefix: str, ordered: bool = True
) -> list[list[int]]:
    """Return each label word's token ids. Words that the model could not tell apart are refused.

    Args:
        tokenizer: The model's tokenizer.
        words: A word for each label.
        prefix: What stands before the word: a space, or nothing.
        ordered: False if a word's score ignores the order of its tokens.
    """
    token_ids = tokenize(tokenizer, [prefix + word.strip() for word in words.values()])
    labels_by_tokens: dict[tuple[int, ...], Label] = {}
    for label, ids in zip(words, token_ids):
        if not ids or tokenizer.unk_token_id in ids:
            raise PromptlabError(f"The model does not know the label word {words[label]!r}. Choose another.")
        first = labels_by_tokens.setdefault(tuple(ids if ordered else sorted(ids)), label)
        if first != label:
            raise PromptlabError(
                f"The label words {words[first]!r} and {words[label]!r} have the same tokens. Change one."
            )
    return token_ids
