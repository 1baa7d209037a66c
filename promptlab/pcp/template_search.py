"""LM-BFF's template search: T5 fills the spans around the label word, with one output for all the examples."""

import re
from collections.abc import Sequence

import torch
import transformers
from torch import Tensor

from promptlab.data.validation import Text
from promptlab.models.loading import load_pretrained

BEFORE, AFTER, END = (f"<extra_id_{i}>" for i in range(3))  # T5's sentinel tokens
LAYOUTS = {
    1: [f"{{text}}{BEFORE} [MASK]{AFTER}", f"{BEFORE} [MASK]{AFTER} {{text}}"],
    2: [f"{{a}}{BEFORE} [MASK]{AFTER} {{b}}"],
}
MAX_EXAMPLES = 48
MAX_WORDS = 60
MAX_NEW_TOKENS = 14


def propose_templates(
    proposer: str, texts: Sequence[Text], words: Sequence[str], beams: int, device: torch.device
) -> list[str]:
    """Return templates in descending order of their mean log-probability over the examples.

    Args:
        proposer: The name of a T5 that was pretrained by span corruption.
        texts: The training texts.
        words: The label word of each text.
        beams: The width of the beam search.
        device: The device to generate on.
    """
    model, tokenizer = load_pretrained(transformers.AutoModelForSeq2SeqLM, proposer, device, "float32")
    examples = [(texts[i], words[i]) for i in torch.randperm(len(texts))[:MAX_EXAMPLES]]

    def average_log_probs(_: Tensor, log_probs: Tensor) -> Tensor:
        """Every example gets the mean over all examples, so all follow the same beams."""
        return log_probs.unflatten(0, (len(examples), -1)).mean(0).repeat(len(examples), 1)

    scores: dict[str, float] = {}
    for layout in LAYOUTS[len(texts[0])]:
        inputs = tokenizer([_fill_layout(layout, *example) for example in examples], padding=True, return_tensors="pt")
        output = model.generate(
            inputs["input_ids"].to(device),
            attention_mask=inputs["attention_mask"].to(device),
            logits_processor=[average_log_probs],
            num_beams=max(2, beams),
            num_return_sequences=beams,
            length_penalty=0.0,
            max_new_tokens=MAX_NEW_TOKENS,
            eos_token_id=tokenizer.convert_tokens_to_ids([END, tokenizer.eos_token]),
            output_scores=True,
            return_dict_in_generate=True,
        )
        for generated_ids, score in zip(output.sequences[:beams], output.sequences_scores.tolist()):
            template = parse_template(layout, tokenizer.decode(generated_ids))
            if template:
                scores[template] = max(score, scores.get(template, score))
    return sorted(scores, key=scores.__getitem__, reverse=True)


def parse_template(layout: str, generated: str) -> str | None:
    """Put T5's two spans into the layout. Return None if it did not generate two, or both are empty.

    Args:
        layout: One of `LAYOUTS`.
        generated: T5's output, with its sentinel tokens.
    """
    span = r"([^<>{}\[\]]*)"
    match = re.search(f"{BEFORE}{span}{AFTER}{span}(?:{END}|</s>)", generated)
    if not match:
        return None
    before, after = (re.sub(r"^(?=\w)", " ", part.strip()) for part in match.groups())
    return layout.replace(BEFORE, before).replace(AFTER, after).strip() if before or after else None


def _fill_layout(layout: str, text: Text, word: str) -> str:
    segments = [" ".join(segment.split()[:MAX_WORDS]) for segment in text]
    values = {"{text}": segments[0], "{a}": segments[0].rstrip(".?! "), "{b}": segments[-1], "[MASK]": word}
    return re.sub(r"\{\w+\}|\[MASK\]", lambda match: values[match[0]], layout)
