"""The PCP estimator and its collator. The method itself is in modeling.py."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

import torch.nn.functional as F
from torch import Tensor

from promptlab.classification.augmentation import back_translate, drop_words
from promptlab.classification.cloze import ManualPrompt
from promptlab.classification.modeling import compute_masked_mean
from promptlab.classification.prediction import Texts
from promptlab.classification.template import ClozeCollator
from promptlab.core.batching import Batch
from promptlab.core.errors import PromptlabError, build_name_error, check_counts, check_number
from promptlab.data.validation import LabelledTexts, Text
from promptlab.models.masked import MaskedLM
from promptlab.pcp.modeling import PCPModel, PromptGenerator, WarmUpObjective, compute_consistency
from promptlab.training import trainer
from promptlab.training.trainer import Collate

CALIBRATIONS = ("WO", "WR", "SO", "none")
SIMPLE_WORDS = (" the", " a", ".")
WARM_UP_EXAMPLES = 32
WARM_UP_MIN_STEPS = 100
WARM_UP_BATCH_SIZE = 8
WARM_UP_LEARNING_RATE = 3e-3


class ContrastiveCollator(ClozeCollator):
    """Adds the inputs of the diversity loss to each training step, if `augment` is set."""

    augment: Callable[[list[str]], list[str]] | None = None  # from strings x to their copies x⁺

    def create_collate(self, train: LabelledTexts) -> Collate:
        """Return a collate function whose last micro-batch has `contrastive_ids` and `contrastive_text_mask`.

        Args:
            train: The training examples.
        """
        if self.augment is None:
            return super().create_collate(train)
        examples = self.encode(train.texts)
        augmented = self.augment([segment for text in train.texts for segment in text])
        segment_count = len(train.texts[0])
        copies = self.encode(list(zip(*(augmented[i::segment_count] for i in range(segment_count)))))

        def collate(indices: list[int], step: int) -> list[Batch]:
            batches = self.create_micro_batches([examples[i] for i in indices], [train.targets[i] for i in indices])
            position = random.Random(step).random()  # a long text and its copy give the window at this fraction
            windows = [source[i][int(position * len(source[i]))] for source in (examples, copies) for i in indices]
            contrastive = self.pad_for_training(windows)
            batches[-1]["contrastive_ids"] = contrastive["input_ids"]
            batches[-1]["contrastive_text_mask"] = contrastive["text_mask"]
            return batches

        return collate


@dataclass(eq=False, repr=False, kw_only=True)
class PCP(ManualPrompt):
    """PCP-tuning: a generated prompt T(x) replaces the template's k tokens. See also `ManualPrompt`.

    Args:
        probe: Add the logits of a ridge regression on a middle layer. False is the method as published.
        calibration: How T(x) is kept near real words, where h(T) are the template's embeddings.
            "WO": T(x) = h(T) + `lam`·PG(x).
            "SO": the same, where T is `prompt_length` simple words sampled at random.
            "WR": T(x) = PG(x), after PG is warmed up to output h(T).
            "none": T(x) = PG(x).
        lam: λ, the weight of PG(x).
        beta: β in the loss, cross-entropy + β·L_d. 0 turns the diversity loss off.
        tau: τ, the temperature of the diversity loss.
        prompt_length: k, for "SO" only.
        translators: Models that make x⁺ by back-translation. Without them, x⁺ drops a few words of x.
        module_class: A subclass of `PCPModel` to train in its place.
    """

    probe: bool = True
    calibration: str = "WO"
    lam: float = 1.0
    beta: float = 10.0
    tau: float = 0.1
    prompt_length: int = 3
    translators: Sequence[str] = ()
    module_class: type[PCPModel] | None = None

    if TYPE_CHECKING:  # at run time an annotation would become a dataclass field
        module_: PCPModel = field(init=False)

    @property
    def generator_(self) -> PromptGenerator:
        """The prompt generator PG."""
        return self.module_.generator

    def check_params(self) -> None:
        """Refuse invalid settings."""
        if self.calibration not in CALIBRATIONS:
            raise build_name_error("calibration", self.calibration, CALIBRATIONS)
        if isinstance(self.translators, str):
            raise PromptlabError("translators must be a list of models: to the pivot language, and back.")
        check_counts(prompt_length=self.prompt_length)
        check_number("lam", self.lam, minimum=0)
        check_number("beta", self.beta, minimum=0)
        check_number("tau", self.tau, minimum=1e-3)
        super().check_params()

    def select_template(self, backbone: MaskedLM, train: LabelledTexts, dev: LabelledTexts | None) -> str:
        """Return a template of simple words for "SO", and otherwise the one that `ManualPrompt` selects.

        Args:
            backbone: The masked language model.
            train: The training examples.
            dev: The validation examples, if any.
        """
        if self.calibration == "SO":
            return sample_simple_template(self.prompt_length, self.metadata_["segment_count"], self.seed)
        return super().select_template(backbone, train, dev)

    def create_module(self, backbone: MaskedLM, train: LabelledTexts | None) -> tuple[PCPModel, ClozeCollator]:
        """Return the module, warmed up for "WR", and its collator.

        Args:
            backbone: The masked language model.
            train: The training examples, or None for a saved classifier.
        """
        collator = ContrastiveCollator(backbone, self.template_, self.label_words_, self.max_length)
        collator.check_template_has_tokens()
        if self.beta and self.translators:
            collator.augment = partial(back_translate, translators=self.translators, device=self.device_)
        elif self.beta:
            collator.augment = partial(drop_words, seed=self.seed)
        lam = self.lam if self.calibration in ("WO", "SO") else None
        module_class = self.module_class or PCPModel
        module = module_class(backbone, collator.label_ids, collator.template_ids, lam, self.beta, self.tau)
        if train and self.calibration == "WR":
            self._warm_up_generator(module.to(self.device_), collator, train.texts)
        return module, collator

    def prompts(self, texts: Texts) -> Tensor:
        """Return T(x) for each text, [texts, k, hidden].

        Args:
            texts: Strings or pairs.
        """
        validated = self.validate_inputs(texts)
        return self._map_embeddings(self.module_.compute_prompts, validated)

    def consistency(self, texts: Texts) -> float:
        """Return C over these texts, each represented by the mean of its token embeddings.

        Args:
            texts: Strings or pairs.
        """
        validated = self.validate_inputs(texts)
        inputs = self._map_embeddings(compute_masked_mean, validated)
        return compute_consistency(inputs, self._map_embeddings(self.generator_, validated))

    def nearest_words(self, texts: Texts, n: int = 3) -> list[list[list[str]]]:
        """Return, for each text and each of its k prompt vectors, the tokens with the highest cosine similarity.

        Args:
            texts: Strings or pairs.
            n: Tokens for each vector.
        """
        prompts = self.prompts(texts)
        table = F.normalize(self.module_.backbone.embedding_table.cpu(), dim=1)
        decode = self.collator_.tokenizer.decode
        nearest_ids = [(prompt @ table.T).topk(n).indices.tolist() for prompt in prompts]
        return [[[decode([token_id]) for token_id in token_ids] for token_ids in text] for text in nearest_ids]

    def _map_embeddings(self, function: Callable[[Tensor, Tensor], Tensor], texts: Sequence[Text]) -> Tensor:
        embed = self.module_.backbone.embed
        return self.map_texts(lambda batch: function(embed(batch["input_ids"]), batch["text_mask"]), texts)

    def _warm_up_generator(self, module: PCPModel, collator: ClozeCollator, texts: Sequence[Text]) -> None:
        sample = random.Random(self.seed).sample(texts, min(len(texts), WARM_UP_EXAMPLES))
        windows = [example[0] for example in collator.encode(sample)]
        epoch_steps = math.ceil(len(windows) / WARM_UP_BATCH_SIZE)
        step_count = epoch_steps * math.ceil(WARM_UP_MIN_STEPS / epoch_steps)
        trainer.train(
            WarmUpObjective(module),
            lambda indices, step: [collator.pad_for_training([windows[i] for i in indices])],
            range(len(windows)),
            trainer.TrainingArguments(step_count, WARM_UP_BATCH_SIZE, WARM_UP_LEARNING_RATE, self.seed),
            parameters=dict(module.generator.named_parameters()),
            capture=True,
        )
        module.generator.requires_grad_()  # the trainer froze it


def sample_simple_template(length: int, segment_count: int, seed: int) -> str:
    """Return the template of "SO": simple words at random, with the mask at a random position among them.

    Args:
        length: The number of words.
        segment_count: 1 for texts, 2 for pairs.
        seed: The seed.
    """
    rng = random.Random(seed)
    words = [rng.choice(SIMPLE_WORDS)]
    while len(words) < length:  # two consecutive full stops would be one token
        words.append(rng.choice([word for word in SIMPLE_WORDS if word != "." or words[-1] != "."]))
    words.insert(rng.randint(0, length), " [MASK]")
    return "{text}" + "".join(words) if segment_count == 1 else "{a}" + "".join(words) + " {b}"
