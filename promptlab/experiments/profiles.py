"""The profiles: the models and sizes of a run, for each method."""

from dataclasses import dataclass
from typing import Any

from promptlab.core.errors import build_name_error


@dataclass(frozen=True)
class ControlPESettings:
    """The size of a run of ControlPE.

    Args:
        chat_model: The model of the brevity and refusal dials.
        reasoning_model: The model of the reasoning dial, since the smallest one solves no word problems.
        study_model: The model of the refusal and GSM8K studies, which follow the paper.
        n_train: Questions to distill on.
        n_refusal_train: Labelled document questions for notebook 04's dial.
        n_reasoning_train: Questions to distill the reasoning prompt on.
        n_calibration: Questions to choose a strength on.
        n_test: Test questions.
        n_sweep: Test questions where each is answered at length at many strengths.
        n_documents: Test questions about passages.
        max_new_tokens: The longest answer.
        epochs: Training epochs.
        batch_size: Examples in a training step.
        learning_rate: The LoRA's learning rate.
    """

    chat_model: str
    reasoning_model: str
    study_model: str
    n_train: int
    n_refusal_train: int
    n_reasoning_train: int
    n_calibration: int
    n_test: int
    n_sweep: int
    n_documents: int
    max_new_tokens: int
    epochs: int
    batch_size: int
    learning_rate: float

    @property
    def training(self) -> dict[str, Any]:
        """The keyword arguments for `ControlPE.train`."""
        return {"epochs": self.epochs, "batch_size": self.batch_size, "learning_rate": self.learning_rate}

    @property
    def brief_training(self) -> dict[str, Any]:
        """The same for a short run, which needs smaller batches to get enough steps."""
        return self.training | {"batch_size": max(2, self.batch_size // 2)}


@dataclass(frozen=True)
class PCPSettings:
    """The size of a run of the few-shot classifiers.

    Args:
        model: The masked language model.
        proposer: The T5 that generates LM-BFF's templates.
        embedder: The sentence embedding model that notebook 13 combines with PCP.
        k: Training examples in each class.
        n_test: Test examples, or None for all.
        steps: Training steps, or None for each classifier's default.
        translators: The back-translation models for PCP's x⁺. With none, words are dropped.
        grid: Hyperparameters to choose among on the validation set. Empty means the defaults.
    """

    model: str
    proposer: str
    embedder: str
    k: int
    n_test: int | None
    steps: int | None
    translators: tuple[str, ...]
    grid: list[dict[str, float]]


@dataclass(frozen=True)
class TuningSettings:
    """The size of a run of prompt tuning.

    Args:
        models: The study of model size uses all, and the rest use the first.
        span_corrupted: A T5 that was pretrained on span corruption only.
        lm_adapted: The same after LM adaptation. If empty, it is adapted here for `side_steps`.
        prompt_length: The number of prompt vectors.
        learning_rate: The prompt's learning rate.
        steps: Training steps in notebook 09.
        side_steps: Training steps in a study.
        batch_size: Examples in a training step.
        n_test: Test examples, or None for all.
    """

    models: tuple[str, ...]
    span_corrupted: str
    lm_adapted: str
    prompt_length: int
    learning_rate: float
    steps: int
    side_steps: int
    batch_size: int
    n_test: int | None

    @property
    def prompt(self) -> dict[str, Any]:
        """The keyword arguments for `PromptTuning`."""
        return {"prompt_length": self.prompt_length, "learning_rate": self.learning_rate, "batch_size": self.batch_size}


@dataclass(frozen=True)
class UDGSettings:
    """The size of a run of UDG.

    Args:
        generator: The model that generates examples.
        classifier: The masked language model that is trained on them.
        n_per_class: Generated examples in each class, in a study.
        n_per_class_in_notebook: The same in a notebook, for two classes. More classes share that total.
        max_new_tokens: The longest generated example.
        n_test: Test examples, or None for all.
    """

    generator: str
    classifier: str
    n_per_class: int
    n_per_class_in_notebook: int
    max_new_tokens: int
    n_test: int | None

    def count_notebook_texts(self, class_count: int) -> int:
        """Return the number of texts that a notebook generates for each class.

        Args:
            class_count: The number of classes.
        """
        return max(4, 2 * self.n_per_class_in_notebook // class_count)


@dataclass(frozen=True)
class PRCASettings:
    """The size of a run of PRCA.

    Args:
        adapter: The model that compresses passages.
        readers: Three generators: a cheap T5 to train against, a chat model, and a T5 that reads long contexts well.
        k: Passages retrieved for each question.
        window: The adapter's input length in tokens.
        n_random: Questions for a stage 1 on random sentences.
        n_extraction: Questions for a stage 1 on the evidence.
        n_reward: Questions for stage 2.
        n_dev: Validation questions.
        n_test: Test questions.
        n_notebook_test: The test questions that a notebook uses.
        learning_rate: Stage 2's learning rate.
    """

    adapter: str
    readers: tuple[str, str, str]
    k: int
    window: int
    n_random: int
    n_extraction: int
    n_reward: int
    n_dev: int
    n_test: int
    n_notebook_test: int
    learning_rate: float

    @property
    def sizes(self) -> tuple[int, int, int]:
        """The `sizes` argument of `load_questions`."""
        return self.n_extraction + self.n_reward, self.n_dev, self.n_test


@dataclass(frozen=True)
class Profile:
    """The settings of every method at one scale.

    Args:
        name: "smoke", "cpu", "gpu" or "paper".
        controlpe: ControlPE's settings.
        pcp: The few-shot classifiers' settings.
        tuning: Prompt tuning's settings.
        udg: UDG's settings.
        prca: PRCA's settings.
    """

    name: str
    controlpe: ControlPESettings
    pcp: PCPSettings
    tuning: TuningSettings
    udg: UDGSettings
    prca: PRCASettings

    def get_seeds(self, cpu_seed_count: int = 3) -> tuple[int, ...]:
        """Return the seeds of a study: one at `smoke`, and all five at `gpu` and `paper`.

        Args:
            cpu_seed_count: The number of seeds at `cpu`.
        """
        return SEEDS[: {"smoke": 1, "cpu": cpu_seed_count}.get(self.name, len(SEEDS))]


TINY, SMALL, MEDIUM = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B"))
LLAMA = "meta-llama/Llama-2-7b-chat-hf"
DISTILLED = "distilbert/distilroberta-base"
ROBERTA, ROBERTA_LARGE = (f"FacebookAI/roberta-{size}" for size in ("base", "large"))
FLAN_SIZES = tuple(f"google/flan-t5-{size}" for size in ("small", "base", "large"))
FLAN_SMALL, FLAN_BASE, FLAN_LARGE = FLAN_SIZES
ADAPTED = tuple(f"google/t5-{size}-lm-adapt" for size in ("base", "small", "large", "xl"))
T5_SMALL, T5_BASE, T5_3B = (f"google-t5/t5-{size}" for size in ("small", "base", "3b"))
T5_1_1 = "google/t5-v1_1-base"
BART = "facebook/bart-large-cnn"
RANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
MPNET = "sentence-transformers/all-mpnet-base-v2"
OPUS = ("Helsinki-NLP/opus-mt-en-zh", "Helsinki-NLP/opus-mt-zh-en")
GERMAN = (FLAN_BASE, FLAN_BASE)  # back-translation with a model that the course has already
SEEDS = (13, 21, 42, 87, 100)
LM_BFF_GRID = [{"learning_rate": rate, "batch_size": size} for rate in (1e-5, 2e-5, 5e-5) for size in (2, 4, 8)]

# fmt: off
_CONTROLPE = {
    #                          chat    reason  study    train refusal reason calib test sweep docs tokens, training
    "smoke": ControlPESettings(TINY,   TINY,   TINY,        8,      8,      4,   4,   4,   3,   6,  12, 1,   4, 3e-3),
    "cpu":   ControlPESettings(TINY,   SMALL,  MEDIUM,    128,    512,     32,  80,  64,  48, 128, 192, 2,   8, 1e-3),
    "gpu":   ControlPESettings(MEDIUM, MEDIUM, MEDIUM,  1_000,  1_000,    320, 500, 500, 200, 400, 256, 2,  16, 5e-4),
    "paper": ControlPESettings(LLAMA,  LLAMA,  LLAMA,  10_000, 10_000, 10_000, 500, 500, 200, 400, 512, 3, 128, 3e-4),
}
_PCP = {
    #                    model          proposer  embedder   k  test  steps  translators, grid
    "smoke": PCPSettings(DISTILLED,     T5_SMALL, EMBEDDER,  2,    8,     2, (),     []),
    "cpu":   PCPSettings(ROBERTA,       T5_BASE,  MPNET,    16,  500,  None, (),     []),
    "gpu":   PCPSettings(ROBERTA_LARGE, T5_BASE,  MPNET,    16, None,   250, GERMAN, []),
    "paper": PCPSettings(ROBERTA_LARGE, T5_3B,    MPNET,    16, None, 1_000, OPUS,   LM_BFF_GRID),
}
_TUNING = {
    #                       models                   span      adapted  length   lr   steps    side batch  test
    "smoke": TuningSettings((FLAN_SMALL,),           T5_SMALL, "",           4, 1.5,      2,      2,    4,    8),
    "cpu":   TuningSettings(FLAN_SIZES,              T5_SMALL, "",          20, 1.5,    400,    150,    8,  500),
    "gpu":   TuningSettings((FLAN_BASE, FLAN_SMALL), T5_BASE,  "",          20, 1.5,  1_000,    500,   16, None),
    "paper": TuningSettings(ADAPTED,                 T5_1_1,   ADAPTED[0], 100, 0.3, 30_000, 30_000,   32, None),
}
_UDG = {
    #                    generator, classifier   study notebook tokens  test
    "smoke": UDGSettings(TINY,   DISTILLED,          6,       6,    10,    8),
    "cpu":   UDGSettings(TINY,   ROBERTA,          400,     200,    32,  500),
    "gpu":   UDGSettings(MEDIUM, ROBERTA_LARGE,  2_000,   1_000,    48, None),
    "paper": UDGSettings(LLAMA,  ROBERTA_LARGE, 10_000,  10_000,    96, None),
}
_PRCA_READERS = {
    "smoke": (FLAN_SMALL, TINY, FLAN_SMALL),
    "cpu":   (FLAN_SMALL, SMALL, FLAN_BASE),
    "gpu":   (FLAN_BASE, MEDIUM, FLAN_LARGE),
    "paper": (FLAN_LARGE, LLAMA, FLAN_LARGE),
}
_PRCA = {
    #                     adapter     readers                 k window  random evidence reward  dev   test notebook lr
    "smoke": PRCASettings(FLAN_SMALL, _PRCA_READERS["smoke"], 2,    96,     4,      6,      4,   2,     3,     3, 3e-4),
    "cpu":   PRCASettings(FLAN_SMALL, _PRCA_READERS["cpu"],   3,   256,    96,    800,    256,  48,   300,   100, 3e-4),
    "gpu":   PRCASettings(FLAN_BASE,  _PRCA_READERS["gpu"],   5,   384,   200,  8_000,    800, 200, 1_000,   300, 1e-4),
    "paper": PRCASettings(BART,       _PRCA_READERS["paper"], 5, 1_024, 2_000, 80_000, 20_000, 500, 5_000, 5_000, 5e-5),
}
# fmt: on
PROFILES = {name: Profile(name, _CONTROLPE[name], _PCP[name], _TUNING[name], _UDG[name], _PRCA[name]) for name in _PCP}


def get_profile(name: str = "auto") -> Profile:
    """Return a profile by name.

    Args:
        name: "smoke", "cpu", "gpu", "paper", or "auto": `gpu` if the default device is CUDA, and `cpu` otherwise.
    """
    if name == "auto":
        from promptlab.core.devices import choose_device

        name = "gpu" if choose_device().type == "cuda" else "cpu"
    if name not in PROFILES:
        raise build_name_error("profile", name, ["auto", *PROFILES])
    return PROFILES[name]
