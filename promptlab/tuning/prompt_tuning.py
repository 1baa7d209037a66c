"""The PromptTuning estimator. The method itself is in modeling.py."""

import contextlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import save
from torch import Tensor

from promptlab.classification.estimator import Components
from promptlab.classification.prediction import Texts
from promptlab.classification.serialization import serialize_classifier
from promptlab.classification.text_to_text import TextToTextClassifier, TextToTextCollator
from promptlab.core.errors import PromptlabError, build_name_error, check_counts
from promptlab.core.files import write_directory, write_json
from promptlab.core.storage import MANIFEST, save_object
from promptlab.data.validation import LabelledTexts, Text
from promptlab.models.auto import load_text_model
from promptlab.models.base import TextModel
from promptlab.tuning.modeling import GradientNormalization, PromptTuningModel, combine_members

INITIALIZATIONS = ("labels", "vocabulary", "random")
COMMON_TOKEN_COUNT = 5_000  # tokenizers order their tokens roughly by frequency
T5_EMBEDDING_STD = 10.0
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
LABELS_FILE = "labels.json"


@dataclass(eq=False, repr=False, kw_only=True)
class PromptTuning(TextToTextClassifier):
    """Trains a soft prompt on a frozen model. See `TextToTextClassifier` and `Classifier` for the shared arguments.

    Args:
        prompt_length: The number of vectors in the prompt.
        start: The initialization: "random" is uniform noise, "vocabulary" samples common tokens' embeddings, and
            "labels" replaces the first of those by the label words' embeddings.
        n_prompts: The size of the ensemble. Its prompts train in one batch, and vote.
        learning_rate: The peak learning rate for a T5. For another model it is scaled by the embeddings' std / 10.
    """

    prompt_length: int = 20
    start: str = "labels"
    n_prompts: int = 1
    learning_rate: float = 1.5

    if TYPE_CHECKING:  # at run time an annotation would become a dataclass field
        module_: PromptTuningModel = field(init=False)

    @property
    def prompts_(self) -> Tensor:
        """The soft prompts, [n_prompts, prompt_length, hidden]."""
        self.check_fitted()
        return self.module_.prompts

    def check_params(self) -> None:
        """Refuse invalid settings."""
        super().check_params()
        check_counts(prompt_length=self.prompt_length, n_prompts=self.n_prompts)
        if self.start not in INITIALIZATIONS:
            raise build_name_error("start", self.start, INITIALIZATIONS)

    def load_backbone(self, revision: str | None) -> TextModel:
        """Load the frozen model, or refuse one that cannot take a soft prompt.

        Args:
            revision: The required revision, if any.
        """
        dtype = "float32" if self.device_.type == "cpu" else self.dtype
        backbone = load_text_model(self.model, self.device_, dtype, revision=revision)
        backbone.check_inputs_embeds()
        return backbone

    def build_components(
        self, backbone: TextModel, train: LabelledTexts | None, dev: LabelledTexts | None
    ) -> Components:
        """Build the module, with its initial prompts, and its collator.

        Args:
            backbone: The frozen model.
            train: Not used.
            dev: Not used.
        """
        backbone.cast_linear_weights(self.dtype_)
        collator = TextToTextCollator(self, backbone, self.prompt_length, self.n_prompts)
        table_size = len(backbone.model.get_input_embeddings().weight)  # a tokenizer may have more tokens, or fewer
        token_ids = torch.arange(min(COMMON_TOKEN_COUNT, len(backbone.tokenizer), table_size))
        common_ids = token_ids[~torch.isin(token_ids, torch.tensor(backbone.tokenizer.all_special_ids))]
        prompts = [self._initialize_prompt(backbone, common_ids, collator.label_ids) for _ in range(self.n_prompts)]
        module = PromptTuningModel(backbone, collator.target_ids, torch.stack(prompts))
        is_t5 = backbone.model.config.model_type in ("t5", "mt5", "umt5")
        lr_multiplier = 1 if is_t5 else _embed_tokens(backbone, token_ids).std().item() / T5_EMBEDDING_STD
        return Components(module, collator, {"prompts": self.learning_rate * lr_multiplier}, [GradientNormalization()])

    def compute_log_probs(self, texts: Sequence[Text]) -> Tensor:
        """Return the log-probabilities [texts, classes]. Each prompt reads all of a long text before the vote.

        Args:
            texts: Validated texts.
        """
        if not texts:
            return super().compute_log_probs(texts)
        logits = self.map_texts(self.module_.compute_member_logits, texts)
        return combine_members(logits.double()).log_softmax(1)

    def member_proba(self, texts: Texts) -> np.ndarray:
        """Return each prompt's own probabilities, [texts, n_prompts, classes].

        Args:
            texts: Strings or pairs, as in `fit`.
        """
        inputs = self.validate_inputs(texts)
        return self.map_texts(self.module_.compute_member_logits, inputs).softmax(2).numpy()

    def nearest_tokens(self, n: int = 5, member: int = 0) -> list[list[str]]:
        """Return, for each vector of a prompt, the tokens whose embeddings have the highest cosine similarity to it.

        Args:
            n: The number of tokens for each vector.
            member: The prompt's index in the ensemble.
        """
        prompt = self._get_prompt(member)
        table = F.normalize(self.model_.get_input_embeddings().weight[: len(self.tokenizer_)].float(), dim=1)
        return [self.tokenizer_.convert_ids_to_tokens(ids) for ids in (prompt @ table.T).topk(n).indices.tolist()]

    def save(self, directory: str | Path) -> None:
        """Save the classifier. The directory is also a peft adapter that holds the first prompt.

        Args:
            directory: The destination.
        """
        destination = Path(directory).expanduser()
        info, tensors = serialize_classifier(self)
        save_object(destination, info["kind"], info, tensors, lambda staging: self._write_adapter(staging, destination))

    def export(self, folder: str | Path, member: int = 0) -> None:
        """Write one prompt as an adapter that peft loads. It replaces nothing but an earlier export.

        Args:
            folder: The destination directory.
            member: The prompt's index in the ensemble.
        """
        destination = Path(folder).expanduser()
        with write_directory(destination) as staging:
            if (destination / MANIFEST).exists():
                raise PromptlabError(f"{destination} already holds a saved object. Export to a new directory.")
            self._write_adapter(staging, destination, member)

    def _write_adapter(self, staging: Path, destination: Path, member: int = 0) -> None:
        from peft import PromptTuningConfig  # the import takes seconds

        prompt = self._get_prompt(member).cpu().contiguous()
        _check_destination(destination)
        (staging / ADAPTER_WEIGHTS).write_bytes(save({"prompt_embeddings": prompt}, metadata={"format": "pt"}))
        backbone = self.module_.backbone
        PromptTuningConfig(
            task_type="SEQ_2_SEQ_LM" if backbone.is_encoder_decoder else "CAUSAL_LM",
            base_model_name_or_path=backbone.name,
            num_virtual_tokens=prompt.shape[0],
            token_dim=prompt.shape[1],
            num_transformer_submodules=1,
            inference_mode=True,
        ).save_pretrained(str(staging))
        token_ids = {
            "before": self.collator_.prefix_ids,
            "between": self.collator_.separator_ids,
            "after": self.collator_.suffix_ids,
            "labels": self.collator_.target_ids,
        }
        labels = {"format_version": 1, "label_words": list(self.label_words_.items()), "token_ids": token_ids}
        write_json(staging / LABELS_FILE, labels)

    def _initialize_prompt(self, backbone: TextModel, common_ids: Tensor, label_ids: Sequence[list[int]]) -> Tensor:
        if self.start == "random":
            return torch.rand(self.prompt_length, _embed_tokens(backbone, common_ids[:1]).shape[1]) - 0.5
        prompt = _embed_tokens(backbone, common_ids[torch.randint(len(common_ids), (self.prompt_length,))])
        if self.start == "labels":
            for vector, ids in zip(prompt, label_ids):
                vector.copy_(_embed_tokens(backbone, torch.tensor(ids)).mean(0))
        return prompt

    def _get_prompt(self, member: int) -> Tensor:
        prompts = self.prompts_.detach()
        if member not in range(-len(prompts), len(prompts)):
            raise PromptlabError(f"member must be an index below n_prompts={len(prompts)}, not {member!r}.")
        return prompts[member]


def _embed_tokens(backbone: TextModel, token_ids: Tensor) -> Tensor:
    """Return [tokens, hidden] in float32 on the CPU. Some models, such as Gemma, scale their table's rows."""
    return backbone.embed(token_ids.to(backbone.device)).float().cpu()


def _check_destination(directory: Path) -> None:
    """Refuse a directory that holds a model, or a file that would be replaced and that PromptTuning did not write."""
    names = ["config.json", ADAPTER_CONFIG, ADAPTER_WEIGHTS, LABELS_FILE]
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        is_prompt = json.loads((directory / ADAPTER_CONFIG).read_bytes())["peft_type"] == "PROMPT_TUNING"
        if is_prompt and "label_words" in json.loads((directory / LABELS_FILE).read_bytes()):
            names = ["config.json"]
    for name in names:
        if (directory / name).exists():
            raise PromptlabError(f"{directory} already holds another object's {name}. Choose a new directory.")
