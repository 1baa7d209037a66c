"""PCP-tuning (personalized continuous prompts): cloze classification with a prompt generated from each input x.

A masked language model fills the [MASK] of a template such as "x It was [MASK].", and a label word stands for each
class. `ClozeModel.forward` runs it on `embed_inputs`, and returns each label word's mean logit at [MASK].

    PG(x) = MLP(mean of BiLSTM(x))            the prompt generator: k vectors
    T(x)  = h + λ·PG(x)                       the prompt, where h holds the embeddings of the template's k tokens
    L_ce  = −log p(label word | x, T(x))      a softmax over the label words' logits
    L_d   = InfoNCE(PG(x), PG(x⁺))            the diversity loss; x⁺ is x back-translated, or with words dropped
    L     = L_ce + β·L_d

The paper's "calibration" keeps T(x) near real words, in one of three ways. WO is the sum above, with a well-designed
template, and SO the same with random simple words. WR first trains PG to output h, and then uses T(x) = PG(x).
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from promptlab.classification.modeling import ClozeModel, insert_prompts
from promptlab.core.batching import Batch
from promptlab.core.devices import autocast
from promptlab.models.lstm import compute_mean_lstm_state
from promptlab.models.masked import MaskedLM


class PromptGenerator(nn.Module):
    """PG: a BiLSTM encodes the text, its states are averaged, and a two-layer MLP maps that mean to k vectors.

    Args:
        embedding_size: The size of a token embedding.
        prompt_length: k.
        hidden_size: The size of the LSTM's state in each direction.
    """

    def __init__(self, embedding_size: int, prompt_length: int, hidden_size: int = 128) -> None:
        super().__init__()
        state_size = 2 * hidden_size
        self.lstm = nn.LSTM(embedding_size, hidden_size, batch_first=True, bidirectional=True)
        self.mlp = nn.Sequential(
            nn.Linear(state_size, state_size), nn.ReLU(), nn.Linear(state_size, prompt_length * embedding_size)
        )

    def forward(self, inputs_embeds: Tensor, text_mask: Tensor) -> Tensor:
        """Return PG(x) [batch, k, embedding_size]. No gradient reaches the embeddings.

        Args:
            inputs_embeds: [batch, length, embedding_size].
            text_mask: [batch, length], True at the text's tokens, and False at the template's and at padding.
        """
        with autocast(inputs_embeds.device, torch.float32):  # rounding errors would accumulate along the text
            mean_state = compute_mean_lstm_state(self.lstm, inputs_embeds.detach(), text_mask)
            return self.mlp(mean_state).unflatten(1, (-1, inputs_embeds.shape[2]))


class PCPModel(ClozeModel):
    """A cloze model in which T(x) replaces the embeddings of the template's k tokens.

    Args:
        backbone: The masked language model, which is fine-tuned too.
        label_ids: The verbalizer: the token ids of each class's label word.
        template_ids: The ids of the template's k tokens.
        lam: λ, or None for T(x) = PG(x), without the template's embeddings.
        beta: β, the weight of the diversity loss.
        tau: τ, its temperature.
    """

    def __init__(
        self,
        backbone: MaskedLM,
        label_ids: Sequence[list[int]],
        template_ids: Sequence[int],
        lam: float | None,
        beta: float,
        tau: float,
    ) -> None:
        super().__init__(backbone, label_ids, template_ids)
        self.generator = PromptGenerator(backbone.embedding_table.shape[1], len(template_ids))
        self.lam = lam
        self.beta = beta
        self.tau = tau

    def compute_prompts(self, inputs_embeds: Tensor, text_mask: Tensor) -> Tensor:
        """Return T(x) = h + λ·PG(x), [batch, k, hidden].

        Args:
            inputs_embeds: [batch, length, hidden].
            text_mask: [batch, length], True at the text's tokens.
        """
        generated = self.generator(inputs_embeds, text_mask)
        if self.lam is None:
            return generated
        return self.backbone.embed(self.template_ids) + self.lam * generated

    def embed_inputs(self, batch: Batch) -> Tensor:
        """Return the token embeddings [batch, length, hidden], with T(x) at the template's positions.

        Args:
            batch: `input_ids` and `text_mask` [batch, length], and `prompt_indices` [batch, k].
        """
        inputs_embeds = self.backbone.embed(batch["input_ids"])
        prompts = self.compute_prompts(inputs_embeds, batch["text_mask"])
        return insert_prompts(inputs_embeds, batch["prompt_indices"], prompts)

    def compute_loss(self, batch: Batch) -> Tensor:
        """Return L = L_ce + β·L_d.

        Args:
            batch: The inputs of `forward`, `labels`, and `loss_weight` [batch], which is 1 / batch size for a text
                that fits in `max_length`. Unless β = 0, one micro-batch of a step also has `contrastive_ids` and
                `contrastive_text_mask` [2n, length]: all n texts x of the step, and then their copies x⁺.
        """
        logits = self(batch)
        cross_entropy = (F.cross_entropy(logits, batch["labels"], reduction="none") * batch["loss_weight"]).sum()
        if "contrastive_ids" not in batch:
            return cross_entropy
        generated = self.generator(self.backbone.embed(batch["contrastive_ids"]), batch["contrastive_text_mask"])
        prompts, augmented_prompts = generated.chunk(2)
        return cross_entropy + self.beta * compute_diversity_loss(prompts, augmented_prompts, self.tau)


def compute_diversity_loss(prompts: Tensor, augmented_prompts: Tensor, tau: float) -> Tensor:
    """Return the mean of L_d = −log( exp(cos(p, p⁺)/τ) / Σ exp(cos(p, p′)/τ) ), with p′ over both batches except p.

    Args:
        prompts: p = PG(x), [n, ...].
        augmented_prompts: p⁺ = PG(x⁺), [n, ...].
        tau: The temperature τ.
    """
    n = len(prompts)
    logits = compute_cosines(torch.cat([prompts, augmented_prompts]))[:n] / tau  # [n, 2n]
    is_self = torch.eye(n, 2 * n, dtype=torch.bool, device=logits.device)
    positive_indices = torch.arange(n, 2 * n, device=logits.device)
    return F.cross_entropy(logits.masked_fill(is_self, -torch.inf), positive_indices)


def compute_cosines(x: Tensor) -> Tensor:
    """Return cos(xᵢ, xⱼ) as [n, n], in float32.

    Args:
        x: [n, ...]. Each item is flattened.
    """
    with autocast(x.device, torch.float32):
        unit_vectors = F.normalize(x.flatten(1).float(), dim=1)
        return unit_vectors @ unit_vectors.T


def compute_consistency(inputs: Tensor, prompts: Tensor) -> float:
    """Return C: the correlation, over all pairs of texts, between the inputs' cosine and their prompts' cosine.

    Args:
        inputs: A vector for each text, [n, hidden].
        prompts: PG(x), [n, ...].
    """
    i, j = torch.triu_indices(len(inputs), len(inputs), offset=1)
    cosines = torch.stack([compute_cosines(inputs)[i, j], compute_cosines(prompts)[i, j]])
    return torch.corrcoef(cosines)[0, 1].item()


class WarmUpObjective(nn.Module):
    """The first stage of the WR calibration: PG alone learns to output h for any input.

    Args:
        model: The model whose generator is trained.
    """

    def __init__(self, model: PCPModel) -> None:
        super().__init__()
        self.model = model

    def compute_loss(self, batch: Batch) -> Tensor:
        """Return the mean squared error between PG(x) and h.

        Args:
            batch: `input_ids` and `text_mask` [batch, length].
        """
        embed = self.model.backbone.embed
        generated = self.model.generator(embed(batch["input_ids"]), batch["text_mask"])
        return F.mse_loss(generated, embed(self.model.template_ids).detach().expand_as(generated))
