"""LM adaptation: teach a span-corruption T5 to continue a text. The paper does so for 100,000 steps."""

import random
from collections.abc import Iterable
from pathlib import Path

from torch import Tensor, nn

from promptlab.core import devices
from promptlab.core.batching import IGNORE_INDEX, Batch, collate_sequences, get_padded_length, pad_sequences
from promptlab.core.cache import compute_cache_key
from promptlab.core.errors import PromptlabError, check_counts
from promptlab.core.files import recover_directory, write_directory
from promptlab.data.validation import validate_texts
from promptlab.models.auto import load_text_model
from promptlab.models.base import TextModel
from promptlab.models.tokenization import tokenize
from promptlab.training.trainer import TrainingArguments, train

BATCH_SIZE = 16
LEARNING_RATE = 3e-4
MAX_TOKENS = 128  # a longer text is split into several examples


class PrefixLM(nn.Module):
    """The prefix language-modelling objective: read the start of a text, and predict the rest.

    Args:
        backbone: The model that is trained.
    """

    def __init__(self, backbone: TextModel) -> None:
        super().__init__()
        self.backbone = backbone

    def compute_loss(self, batch: Batch) -> Tensor:
        """Return the mean of −log p over the target tokens.

        Args:
            batch: `input_ids` and `attention_mask` [batch, length], and `target_ids` [batch, tokens].
        """
        target_ids = batch["target_ids"]
        scores = self.backbone.score_targets(batch["input_ids"], batch["attention_mask"], target_ids[:, None])
        return -scores.log_probs.sum() / (target_ids != IGNORE_INDEX).sum()


def adapt(name: str | Path, texts: Iterable[str], steps: int, cache: str | Path, seed: int = 0) -> Path:
    """Train a model to continue texts from a random position, and return the adapted model's directory.

    Args:
        name: A model's hub name or directory.
        texts: Unlabelled texts.
        steps: The number of training steps.
        cache: The parent directory of the result, which is reused by an identical call.
        seed: The seed of the sample of texts, their order, the split positions and dropout.
    """
    check_counts(steps=steps)
    texts = [text for (text,) in validate_texts(texts, 1)]
    backbone = load_text_model(name, dtype="float32")
    dtype = devices.choose_autocast_dtype(backbone.device, model_type=backbone.model.config.model_type)
    directory = Path(cache).expanduser() / "adapted" / compute_cache_key(backbone, dtype, texts, steps, seed)
    recover_directory(directory)
    if (directory / "config.json").exists():
        return directory

    sequences = tokenize(backbone.tokenizer, texts)
    examples = [ids[start : start + MAX_TOKENS] for ids in sequences for start in range(0, len(ids) - 1, MAX_TOKENS)]
    if not examples:
        raise PromptlabError("texts must hold a text of at least two tokens.")
    examples = random.Random(seed).sample(examples, min(len(examples), steps * BATCH_SIZE))

    def collate(indices: list[int], step: int) -> list[Batch]:
        return [_split_examples(backbone, [examples[index] for index in indices], random.Random(f"{seed} {step}"))]

    with devices.seed_rng(seed, backbone.device):
        train(
            PrefixLM(backbone).requires_grad_().train(),
            collate,
            range(len(examples)),
            TrainingArguments(steps, BATCH_SIZE, LEARNING_RATE, seed),
            dtype=dtype,
            checkpoint_directory=directory.with_suffix(".unfinished"),
            capture=backbone.supports_cuda_graphs,
        )
    with write_directory(directory) as staging:
        backbone.model.save_pretrained(staging)
        backbone.tokenizer.save_pretrained(staging)
    return directory


def _split_examples(backbone: TextModel, examples: list[list[int]], rng: random.Random) -> Batch:
    inputs = []
    targets = []
    for ids in examples:
        position = rng.randrange(1, len(ids))
        inputs.append([*ids[:position], backbone.tokenizer.eos_token_id])
        targets.append([*ids[position:], backbone.tokenizer.eos_token_id])
    input_length = get_padded_length(max(map(len, inputs)), backbone.device, MAX_TOKENS)
    target_length = get_padded_length(max(map(len, targets)), backbone.device, MAX_TOKENS)
    return collate_sequences(inputs, input_length) | {"target_ids": pad_sequences(targets, IGNORE_INDEX, target_length)}
