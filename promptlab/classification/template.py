"""From a template such as "{text} It was [MASK]." and a text to a cloze model's inputs."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from promptlab.classification.collation import Collator
from promptlab.classification.windows import Span, Window, format_segments, is_punctuation
from promptlab.core.batching import Batch
from promptlab.core.errors import PromptlabError
from promptlab.data.validation import Label, Text
from promptlab.models.masked import MaskedLM
from promptlab.models.tokenization import tokenize, tokenize_label_words

OTHER, TEXT, TEMPLATE, MASK, VIRTUAL = range(5)  # token types; VIRTUAL marks the positions of P-tuning's prompt
PLACEHOLDER = re.compile(r"(\s*(?:\{\w*\}|\[MASK\]))")
FIELDS = {1: ["{text}"], 2: ["{a}", "{b}"]}  # by segment count


def check_template(template: str, segment_count: int) -> None:
    """Refuse a template that does not have each placeholder exactly once.

    Args:
        template: The template.
        segment_count: 1 for texts, 2 for pairs.
    """
    placeholders = PLACEHOLDER.findall(template) if isinstance(template, str) else []
    fields = FIELDS[segment_count]
    if sorted(map(str.strip, placeholders)) != ["[MASK]", *fields]:
        raise PromptlabError(f"The template {template!r} needs {', '.join(fields)} and [MASK], once each.")


class ClozeCollator(Collator):
    """Fills a template. Every window has the whole template and its mask.

    Args:
        backbone: The masked language model.
        template: A template that `check_template` accepts.
        label_words: The word of each class, in the order of the classes.
        max_length: The most tokens in a window.
        virtual_token_count: Positions to reserve for a learned prompt, after the first token.
    """

    def __init__(
        self,
        backbone: MaskedLM,
        template: str,
        label_words: Mapping[Label, str],
        max_length: int,
        virtual_token_count: int = 0,
    ) -> None:
        tokenizer = backbone.tokenizer
        self.template = template
        self.prompt_type = VIRTUAL if virtual_token_count else TEMPLATE
        formats = {}
        layout = [Span([tokenizer.cls_token_id]), Span([tokenizer.mask_token_id] * virtual_token_count, VIRTUAL)]
        parts = [part for part in PLACEHOLDER.split(template.strip()) if part]
        for part, next_part in zip(parts, [*parts[1:], " "]):
            if not PLACEHOLDER.fullmatch(part):
                layout.append(Span(tokenize(tokenizer, [part])[0], TEMPLATE))
            elif part.strip() == "[MASK]":
                layout.append(Span([tokenizer.mask_token_id], MASK))
            else:
                segment = int(part.strip() == "{b}")
                layout.append(Span((), TEXT, segment))
                formats[segment] = (part.removesuffix(part.strip()), is_punctuation(next_part[0]))
        super().__init__(backbone, [*layout, Span([tokenizer.sep_token_id])], max_length)
        self.segment_formats = [formats[segment] for segment in sorted(formats)]
        self.template_ids = [token for span in layout if span.token_type == TEMPLATE for token in span.token_ids]
        self.prompt_length = virtual_token_count or len(self.template_ids)
        space = "" if re.search(r"\S\[MASK\]", template) else " "
        self.label_ids = tokenize_label_words(tokenizer, label_words, space, ordered=False)  # a mean has no order

    def encode(self, texts: Sequence[Text]) -> list[list[Window]]:
        """Return the windows of each text.

        Args:
            texts: Tuples of one or two strings.
        """
        return super().encode([format_segments(text, self.segment_formats) for text in texts])

    def derive_inputs(self, token_types: Tensor) -> Batch:
        """Return the inputs that `ClozeModel` describes.

        Args:
            token_types: [batch, length].
        """
        length = token_types.shape[1]
        prompt_positions = torch.where(token_types == self.prompt_type, torch.arange(length), length)
        return {
            "text_mask": token_types == TEXT,
            "mask_index": (token_types == MASK).int().argmax(1),
            "prompt_indices": prompt_positions.topk(self.prompt_length, largest=False).values,
        }

    def get_export_settings(self) -> dict[str, Any]:
        """Return the base's settings, with the arguments of `format_segments`."""
        return super().get_export_settings() | {"segment_formats": self.segment_formats}

    def find_token_ids(self, texts: Sequence[Text]) -> set[int]:
        """Return the tokens of the filled templates and of the label words.

        Args:
            texts: The training texts.
        """
        return super().find_token_ids(texts).union(*self.label_ids)

    def check_template_has_tokens(self) -> None:
        """Refuse a template that gives a method no tokens to replace by a continuous prompt."""
        if not self.template_ids:
            raise PromptlabError(f"The template {self.template!r} has no words to turn into a prompt. Add some.")
