"""The wrapper of cross-encoders, which score a question and a text together."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import transformers
from torch import Tensor

from promptlab.core.batching import (
    Batch,
    collate_sequences,
    get_batch_limits,
    move_batch,
    pad_sequences,
    split_by_token_count,
)
from promptlab.core.devices import Device
from promptlab.fast import bert, layers
from promptlab.models.base import PretrainedModel


class RerankerModel(PretrainedModel):
    """A cross-encoder, in float32 so that close scores differ. BERT takes the optimized path.

    Args:
        name: A hub name or a directory.
        device: The device. The default is the best available.
        revision: The revision that a saved object was trained with.
    """

    auto_class = transformers.AutoModelForSequenceClassification

    def __init__(self, name: str | Path, device: Device = None, *, revision: str | None = None) -> None:
        super().__init__(name, device, "float32", revision=revision)
        layers.replace_layers(self.model)

    @torch.no_grad()
    def score_pairs(self, pairs: Sequence[tuple[str, str]]) -> np.ndarray:
        """Return a relevance score for each pair. Pairs of similar length are batched, whatever their question.

        Args:
            pairs: (question, text) tuples.
        """
        if not pairs:
            return np.zeros(0)
        encoded = self.tokenizer(*map(list, zip(*pairs)), truncation=True, split_special_tokens=True)
        lengths = np.array(list(map(len, encoded["input_ids"])))
        order = lengths.argsort(kind="stable")
        scores = []
        for chunk in split_by_token_count(lengths[order].tolist(), get_batch_limits(self.device).prediction_tokens):
            batch = collate_sequences([encoded["input_ids"][i] for i in order[chunk]])
            if "token_type_ids" in encoded:
                batch["token_type_ids"] = pad_sequences([encoded["token_type_ids"][i] for i in order[chunk]])
            scores.append(self(move_batch(batch, self.device)))
        return torch.cat(scores).cpu().numpy()[order.argsort()]

    def forward(self, batch: Batch) -> Tensor:
        """Return the scores, [batch].

        Args:
            batch: `input_ids`, `attention_mask` and perhaps `token_type_ids`, each [batch, length].
        """
        if self.model.config.model_type != "bert":
            return self.model(**batch).logits[:, -1]
        backbone = self.model.base_model
        inputs_embeds = backbone.get_input_embeddings()(batch["input_ids"])
        first_index = torch.zeros_like(batch["input_ids"][:, 0])
        state, _ = bert.compute_hidden_state(
            backbone, inputs_embeds, batch["attention_mask"], first_index, batch.get("token_type_ids")
        )
        return self.model.classifier(backbone.pooler(state[:, None]))[:, -1]
