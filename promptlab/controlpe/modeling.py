"""ControlPE (continuously controllable prompt engineering): a low-rank adapter (LoRA) with a strength λ.

A frozen base model answers each question x greedily, inside the task's template (such as "Q: {question}") and with a
prompt (such as "Be brief."), which gives y*. The adapter then learns, at λ = 1, to give y* from the template and x
alone (context distillation). Each adapted linear layer outputs  W₀h + λ·s·B·A·h  for its input h, and only A and B
are trained. Afterwards λ turns the prompt's effect up or down, which is why such an adapter is called a dial.

The loss is the cross-entropy on y*, or the KL divergence from the prompted model's next-token distribution along y*
(Prompt Baking).
"""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from promptlab.controlpe.templates import PLAIN_TEMPLATE
from promptlab.core.batching import Batch
from promptlab.core.cache import compute_digest
from promptlab.core.errors import PromptlabError, build_name_error
from promptlab.models.causal import CausalLM


class LoraLayer(nn.Module):
    """The low-rank update ΔW = s·B·A of one linear layer.

    Args:
        lora_A: A, [rank, in_features].
        lora_B: B, [out_features, rank].
        scale: s, usually alpha / rank.
    """

    def __init__(self, lora_A: Tensor, lora_B: Tensor, scale: float) -> None:
        super().__init__()
        self.lora_A = nn.Parameter(lora_A)
        self.lora_B = nn.Parameter(lora_B)
        self.scale = scale

    def forward(self, x: Tensor, strength: Tensor | float) -> Tensor:
        """Return λ·s·B·A·x, [..., out_features], which the base model adds to the layer's output W₀x.

        Args:
            x: The layer's input, [..., in_features].
            strength: λ, a number or [..., 1].
        """
        low_rank = x.to(self.lora_A.dtype) @ self.lora_A.T
        # λ multiplies once. Scaling both A and B would apply λ².
        update = (strength * self.scale * low_rank) @ self.lora_B.T
        return update.to(x.dtype)

    def compute_delta_weight(self) -> Tensor:
        """Return ΔW = s·B·A, [out_features, in_features]."""
        return self.scale * self.lora_B @ self.lora_A


Lora = dict[str, LoraLayer]  # by the path of the adapted layer in the base model


class Dial(nn.Module):
    """A dial: a LoRA adapter on a frozen base model, whose strength is an argument of the forward pass.

    Args:
        base_model: The frozen model. Several dials share it, and none modifies it.
        lora: The adapter's layers, by the path of the layer that each one adapts.
        template: The template that the adapter was trained under.
        prompt: The prompt that the adapter replaces.
        losses: The loss at each training step.
        system_prompt: The system message that the adapter was trained under.
    """

    def __init__(
        self,
        base_model: CausalLM,
        lora: Lora,
        template: str = PLAIN_TEMPLATE,
        prompt: str = "",
        losses: Sequence[float] = (),
        system_prompt: str = "",
    ) -> None:
        super().__init__()
        self.base_model = base_model
        self.lora = lora
        self.layers = nn.ModuleList(lora.values())  # registers the parameters: nn.ModuleDict forbids dots in a key
        self.template = template
        self.prompt = prompt
        self.losses = list(losses)
        self.system_prompt = system_prompt

    def forward(self, input_ids: Tensor, attention_mask: Tensor, strength: Tensor | float = 1.0) -> Tensor:
        """Return the next-token logits under the weights W₀ + λ·s·B·A, [batch, length, vocabulary].

        Args:
            input_ids: [batch, length], right-padded.
            attention_mask: [batch, length], false at padding.
            strength: λ, a number or [batch, 1]. 0 is the base model, and 1 the trained adapter.
        """
        strengths = strength * torch.ones(len(input_ids), 1, device=input_ids.device)
        return self.base_model(input_ids, attention_mask, [self.lora], strengths)

    def compute_loss(self, batch: Batch) -> Tensor:
        """Return the mean loss over answer tokens. With q the next-token distribution at λ = 1 without the prompt:

        cross-entropy   −log q(y*[t] | question, y*[:t])
        KL divergence   Σ_v p(v)·(log p(v) − log q(v)),  where p = p(· | prompt, question, y*[:t]) is the base model's

        Args:
            batch: `input_ids` [batch, length] holds each question and then its answer, with `attention_mask`.
                `labels` [batch, length] holds the next token where that is part of the answer, and IGNORE_INDEX
                elsewhere. The scalar `loss_weight` is 1 / the number of answer tokens in the training step.
                `teacher_input_ids` [batch, teacher_length], with `teacher_attention_mask`, holds the same
                sequences with the prompt, and selects the KL divergence.
        """
        input_ids = batch["input_ids"]
        attention_mask = batch["attention_mask"]
        labels = batch["labels"]
        strengths = torch.ones(len(input_ids), 1, device=input_ids.device)
        # Each call equals the torch expression above it at the answer's positions, without holding all the logits.
        if "teacher_input_ids" in batch:
            teacher_ids = batch["teacher_input_ids"]
            teacher_mask = batch["teacher_attention_mask"]
            # F.kl_div(logits.log_softmax(-1), teacher_logits.softmax(-1), reduction="sum")
            loss = self.base_model.compute_kl_divergence(
                teacher_ids, teacher_mask, input_ids, attention_mask, labels, [self.lora], strengths
            )
        else:
            # F.cross_entropy(logits, labels, reduction="sum")
            loss = self.base_model.compute_cross_entropy(input_ids, attention_mask, labels, [self.lora], strengths)
        return batch["loss_weight"] * loss

    @property
    def cache_key(self) -> str:
        """The digest of the adapter's current weights and scales."""
        return compute_digest(get_lora_scales(self.lora), get_lora_weights(self.lora))

    def __repr__(self) -> str:
        return f"Dial(template={self.template!r}, prompt={self.prompt!r})"


def create_lora(base_model: CausalLM, rank: int, alpha: float, targets: Sequence[str] | None, seed: int) -> Lora:
    """Return an untrained float32 LoRA. A is random and B is zero, so ΔW starts at zero.

    Args:
        base_model: The model to adapt.
        rank: The inner dimension of B·A.
        alpha: Sets the scale, s = alpha / rank.
        targets: The names of the layers to adapt. None is peft's default: q_proj and v_proj for Llama.
        seed: The seed of A.
    """
    shapes = base_model.get_linear_shapes()
    names = sorted({path.rpartition(".")[2] for path in shapes})
    if targets is None:
        from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as DEFAULT_TARGETS

        targets = [name for name in DEFAULT_TARGETS.get(base_model.model.config.model_type, []) if name in names]
        targets = targets or names
    if isinstance(targets, str) or not targets:
        raise PromptlabError(f"targets must be a list of layer names, from: {', '.join(names)}.")
    for name in targets:
        if name not in names:
            raise build_name_error("layer", name, names)
    rng = torch.Generator().manual_seed(seed)
    lora = {}
    for path, (out_features, in_features) in shapes.items():
        if path.rpartition(".")[2] in targets:
            lora_A = (2 * torch.rand(rank, in_features, generator=rng) - 1) / math.sqrt(in_features)
            lora[path] = LoraLayer(lora_A, torch.zeros(out_features, rank), alpha / rank).to(base_model.device)
    return lora


def fuse_loras(loras: Sequence[Lora], strengths: Sequence[float]) -> Lora:
    """Return one frozen LoRA whose update is Σ λ·ΔW. The factors are concatenated: a sum would add cross terms.

    Args:
        loras: The adapters, which may differ in rank and in their layers.
        strengths: One λ for each adapter.
    """
    fused = {}
    for path in dict.fromkeys(path for lora in loras for path in lora):
        terms = [(lora[path], strength) for lora, strength in zip(loras, strengths) if path in lora]
        lora_A = torch.cat([layer.lora_A for layer, _ in terms], dim=0)
        lora_B = torch.cat([strength * layer.scale * layer.lora_B for layer, strength in terms], dim=1)
        fused[path] = LoraLayer(lora_A, lora_B, 1.0).requires_grad_(False)
    return fused


def get_lora_weights(lora: Lora, prefix: str = "") -> dict[str, Tensor]:
    """Return the parameters under peft's names, such as `model.layers.0.self_attn.q_proj.lora_A.weight`.

    Args:
        lora: The adapter.
        prefix: The start of every name.
    """
    return {
        f"{prefix}{path}.{name}.weight": parameter
        for path, layer in lora.items()
        for name, parameter in layer.named_parameters()
    }


def get_lora_scales(lora: Lora) -> dict[str, float]:
    """Return each layer's scale, by path.

    Args:
        lora: The adapter.
    """
    return {path: layer.scale for path, layer in lora.items()}


def load_lora(base_model: CausalLM, weights: Mapping[str, Tensor], scales: Mapping[str, float], prefix: str) -> Lora:
    """Build a frozen float32 LoRA on the model's device, and check its shapes against the model's layers.

    Args:
        base_model: The model to adapt.
        weights: The parameters, named as by `get_lora_weights`.
        scales: Each layer's scale, by path.
        prefix: The start of every name in `weights`.
    """
    shapes = base_model.get_linear_shapes()
    lora = {}
    for path, scale in scales.items():
        lora_A = weights[f"{prefix}{path}.lora_A.weight"]
        lora_B = weights[f"{prefix}{path}.lora_B.weight"]
        if shapes.get(path) != (lora_B.shape[0], lora_A.shape[1]):
            raise PromptlabError(f"The adapter's layer {path} fits no inner linear layer of {base_model.name}.")
        lora[path] = LoraLayer(lora_A, lora_B, scale).to(base_model.device, torch.float32).requires_grad_(False)
    return lora
