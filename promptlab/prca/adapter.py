"""The PRCA class: `fit_extraction`, then `fit_reward`, then `compress` between a retriever and a generator."""

import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch

from promptlab.core import devices
from promptlab.core.batching import Batch, move_batch
from promptlab.core.cache import find_cache_key, get_unfinished_directory
from promptlab.core.errors import PromptlabError, build_name_error, check_counts, check_number
from promptlab.core.storage import load_cached_object, load_object, save_object
from promptlab.generation.base import Generator, TextFunction
from promptlab.models.seq2seq import Seq2SeqLM
from promptlab.models.tokenization import tokenize
from promptlab.prca.baselines import build_ranked_contexts, join_passages, select_top_sentences
from promptlab.prca.contexts import Context, build_full_context
from promptlab.prca.examples import Example, split_validation, validate_examples
from promptlab.prca.extraction import TARGET_KINDS, build_random_targets, build_targets, collate_targets
from promptlab.prca.modeling import Policy, RewardSettings
from promptlab.prca.processing import Episode, Processor
from promptlab.prca.reader import METRICS, compare_contexts, open_reward_function
from promptlab.prca.retrieval import CrossEncoder, rank_with_bm25
from promptlab.prca.reward import RewardTrainer
from promptlab.prca.rollout import generate_contexts
from promptlab.prca.segmentation import Span
from promptlab.training.callbacks import BestCheckpoint, copy_weights, load_weights
from promptlab.training.trainer import TrainingArguments, count_steps, train

MIN_EXAMPLES_TO_SPLIT = 10


class PRCA:
    """A T5 or BART model that turns a question and its passages into a short context.

    Args:
        model: A hub name or a local directory.
        copy: Whether the context can only be whole sentences of the input. The paper's adapter generates freely.
        point: With `copy`, whether a sentence is selected by any word of it, and the ranker's best sentences fill the
            rest of the budget.
        abbreviate: With `copy` and `point=False`, whether the adapter generates only as many of a sentence's first
            tokens as identify it. Episodes are then a few tokens long, which makes stage 2 several times cheaper.
        window: The maximum input length, in tokens. Of longer passages, the best-ranked sentences go in.
        ranker: A cross-encoder's name. The default is BM25.
        seed: Seeds the order of the examples, the validation split and the sampling.
        device: The device, or None to choose one.
        dtype: The dtype of the matrix multiplications. The weights stay in float32.
        cache: A directory. A stage that was finished there is loaded, and not trained again.
        revision: The revision that `model` must have.
        ranker_revision: The revision that `ranker` must have.
    """

    def __init__(
        self,
        model: str | Path,
        *,
        copy: bool = True,
        point: bool = True,
        abbreviate: bool = False,
        window: int = 512,
        ranker: str | Path | None = None,
        seed: int = 0,
        device: devices.Device = None,
        dtype: str | None = None,
        cache: str | Path | None = None,
        revision: str | None = None,
        ranker_revision: str | None = None,
    ) -> None:
        check_counts(window=window)
        check_number("window", window, minimum=32)
        if abbreviate and (point or not copy):
            raise PromptlabError("abbreviate=True needs copy=True and point=False.")
        backbone = Seq2SeqLM(model, device, "float32", revision=revision)
        cross_encoder = CrossEncoder(ranker, device, revision=ranker_revision) if ranker else None
        autocast_dtype = devices.choose_autocast_dtype(backbone.device, dtype, backbone.model.config.model_type)
        if autocast_dtype == torch.float16:  # it would need loss scaling, which stage 2 does not have
            autocast_dtype = torch.float32
        self.policy = Policy(backbone, autocast_dtype)
        self.processor = Processor(backbone, cross_encoder or rank_with_bm25, window, copy, point, abbreviate)
        self.model = backbone.model
        self.tokenizer = backbone.tokenizer
        self.weights = dict(self.model.named_parameters())
        self.seed = seed
        self.cache = Path(cache).expanduser() if cache else None
        self.settings = {
            "model": backbone.name,
            "copy": copy,
            "point": point,
            "abbreviate": abbreviate,
            "window": window,
            "ranker": cross_encoder.reranker.name if cross_encoder else None,
            "seed": seed,
            "dtype": dtype and str(dtype).removeprefix("torch."),
        }
        self.revisions = {
            "revision": backbone.revision,
            "ranker_revision": cross_encoder.reranker.revision if cross_encoder else None,
        }
        self.log: dict[str, list[dict[str, Any]]] = {"extraction": [], "reward": [], "validation": []}
        self.is_trained = False

    def compress(self, questions: Iterable[str], passages: Iterable[Sequence[str]], max_tokens: int = 64) -> list[str]:
        """Return a context for each question.

        Passages that fit `max_tokens` come back unchanged. An untrained adapter returns its ranker's best sentences.

        Args:
            questions: The questions.
            passages: A list of passages for each.
            max_tokens: The maximum length of a context, in the adapter's tokens.
        """
        return [context.text for context in self._build_contexts(_pair_inputs(questions, passages), max_tokens)]

    def select_spans(
        self, questions: Iterable[str], passages: Iterable[Sequence[str]], max_tokens: int = 64
    ) -> list[list[Span]]:
        """Return the `(passage_index, start, end)` slices that each of `compress`'s contexts consists of, in order.

        Args:
            questions: The questions.
            passages: A list of passages for each.
            max_tokens: The maximum length of a context, in the adapter's tokens.
        """
        if not self.processor.copy:
            raise PromptlabError("An adapter with copy=False writes its own text, which has no spans. Use copy=True.")
        return [context.spans for context in self._build_contexts(_pair_inputs(questions, passages), max_tokens)]

    def run_policy(self, examples: Iterable[object], max_tokens: int = 64) -> list[str]:
        """Return the model's own context for each example, even if it is untrained or the passages fit.

        Args:
            examples: Dicts of `question` and `passages`, or a DataFrame.
            max_tokens: The maximum length of a context.
        """
        check_counts(max_tokens=max_tokens)
        inputs = self.processor.prepare_inputs(validate_examples(examples, answered=False))
        return [context.text for context in generate_contexts(self.policy, self.processor, inputs, max_tokens)]

    def evaluate(
        self, examples: Iterable[object], generator: Generator | TextFunction, max_tokens: int = 64
    ) -> pd.DataFrame:
        """Return the generator's mean scores on the raw passages, the ranker's best sentences and the adapted ones.

        `answer kept` is the fraction of contexts that hold an answer, and `containment` that of the replies.

        Args:
            examples: Dicts of `question`, `passages` and `answers`, or a DataFrame. A refused question is not scored.
            generator: A generator, or a function from a list of prompts to a list of texts.
            max_tokens: The maximum length of an adapted context.
        """
        examples = validate_examples(examples)
        adapted = [context.text for context in self._build_contexts(examples, max_tokens)]
        ranked = select_top_sentences(examples, self.processor.ranker, self.tokenizer, max_tokens)
        contexts = {"raw passages": join_passages(examples), "ranked sentences": ranked, "adapted": adapted}
        table = compare_contexts(examples, contexts, generator, self.count_tokens)
        return table.groupby("context", sort=False)[[*METRICS, "answer kept", "tokens", "seconds"]].mean()

    def count_tokens(self, texts: Sequence[str]) -> list[int]:
        """Return the length of each text in the adapter's tokens.

        Args:
            texts: The texts.
        """
        return [len(ids) for ids in tokenize(self.tokenizer, texts)]

    def fit_extraction(
        self,
        examples: Iterable[object],
        dev: Iterable[object] | None = None,
        *,
        targets: str = "evidence",
        sentences: int | None = None,
        epochs: int = 1,
        batch_size: int = 8,
        learning_rate: float = 2e-4,
    ) -> Self:
        """Run stage 1, which teaches the adapter to generate target contexts. An interrupted call resumes.

        Args:
            examples: Dicts of `question`, `passages` and `answers`, or a DataFrame.
            dev: The validation set, which selects the checkpoint. The default is the split that stage 2 makes too.
            targets: "evidence" teaches the sentences that hold the answer. "random" teaches any sentences and needs
                no answers: as in the paper, the adapter learns only to shorten, and stage 2 teaches it what to keep.
            sentences: The minimum number of sentences in a target. The default is 2 for evidence without `point`, and
                otherwise 1.
            epochs: Passes over the examples that have a target.
            batch_size: Examples in a step.
            learning_rate: The peak learning rate.
        """
        if targets not in TARGET_KINDS:
            raise build_name_error("targets", targets, TARGET_KINDS)
        is_supervised = targets == "evidence"
        default_sentences = 2 if is_supervised and not self.processor.point else 1
        min_sentences = default_sentences if sentences is None else sentences
        check_counts(sentences=min_sentences, epochs=epochs, batch_size=batch_size)
        check_number("learning_rate", learning_rate, minimum=0)
        training_set = validate_examples(examples, answered=is_supervised)
        validation_set = [] if dev is None else validate_examples(dev, answered=is_supervised)
        if dev is None and len(training_set) >= MIN_EXAMPLES_TO_SPLIT:
            training_set, validation_set = split_validation(training_set, self.seed)

        def build_episodes(subset: Sequence[Example]) -> list[Episode]:
            if is_supervised:
                return build_targets(self.processor, subset, min_sentences)
            return build_random_targets(self.processor, subset, min_sentences, self.seed)

        def run_training(checkpoint_directory: Path | None) -> None:
            episodes = build_episodes(training_set)
            if not episodes and is_supervised:
                raise PromptlabError("No passage holds its answer. Retrieve more, or give `supporting` sentences.")
            if not episodes:
                raise PromptlabError("Give at least one example that has passages.")
            validation_batches = collate_targets(self.processor, build_episodes(validation_set))
            step_count = count_steps(epochs, len(episodes), batch_size)
            best_checkpoint = BestCheckpoint(lambda: -self._compute_total_loss(validation_batches))
            losses = train(
                self.policy,
                lambda indices, _: collate_targets(self.processor, [episodes[index] for index in indices]),
                range(len(episodes)),
                TrainingArguments(step_count, batch_size, learning_rate, self.seed),
                parameters=dict(self.policy.named_parameters()),
                callbacks=[best_checkpoint] if validation_batches else [],
                checkpoint_directory=checkpoint_directory,
                capture=self.policy.backbone.supports_cuda_graphs,
            )
            self.log = {"extraction": [{"loss": loss} for loss in losses], "reward": [], "validation": []}

        settings = [targets, min_sentences, epochs, batch_size, learning_rate]
        self._run_stage(run_training, training_set, validation_set, settings)
        self.is_trained = True
        return self

    def fit_reward(
        self,
        examples: Iterable[object],
        generator: Generator | TextFunction | Sequence[Generator | TextFunction],
        dev: Iterable[object] | None = None,
        *,
        method: str = RewardSettings.method,
        samples: int = RewardSettings.samples,
        shares: bool = RewardSettings.shares,
        beta: float = RewardSettings.beta,
        epsilon: float = RewardSettings.epsilon,
        gamma: float = RewardSettings.gamma,
        lam: float = RewardSettings.lam,
        critic_weight: float = RewardSettings.critic_weight,
        updates: int = RewardSettings.updates,
        epochs: int = RewardSettings.epochs,
        batch_size: int = RewardSettings.batch_size,
        learning_rate: float = RewardSettings.learning_rate,
        max_tokens: int = RewardSettings.max_tokens,
        train_encoder: bool = RewardSettings.train_encoder,
    ) -> Self:
        """Run stage 2, which reinforces the contexts that make the generator answer well.

        Answers are saved until the call succeeds, so an interrupted call does not request them again. A plain
        function's answers, and a stage trained on them, are saved only if it has a `cache_key` attribute.

        Args:
            examples: Dicts of `question`, `passages` and `answers`, or a DataFrame.
            generator: A generator or a function of a list of prompts; or a list of them, for their mean reward.
            dev: The validation set. It selects the checkpoint, which may be stage 1's. The default is a fifth of the
                examples, and at most 100.
            method: "group" compares a question's samples with each other. "ppo" uses a critic and GAE, as published.
            samples: With "group", the number of contexts that are sampled for each question.
            shares: With "ppo", whether the reward is distributed over the tokens, as published, or goes to the last.
            beta: The coefficient of the KL divergence from stage 1's policy.
            epsilon: The clip range of the probability ratio.
            gamma: With "ppo", the discount.
            lam: With "ppo", GAE's λ.
            critic_weight: With "ppo", the weight of the value loss.
            updates: Optimizer steps on each batch of episodes.
            epochs: Passes over the examples.
            batch_size: Questions in a batch.
            learning_rate: The policy's constant learning rate.
            max_tokens: The maximum length of a context.
            train_encoder: Whether the encoder is trained too, as published. A step then costs several times as much,
                but an adapter that cannot find the evidence yet learns little without it.
        """
        settings = RewardSettings(
            method=method,
            samples=samples,
            shares=shares,
            beta=beta,
            epsilon=epsilon,
            gamma=gamma,
            lam=lam,
            critic_weight=critic_weight,
            updates=updates,
            epochs=epochs,
            batch_size=batch_size,
            learning_rate=learning_rate,
            max_tokens=max_tokens,
            train_encoder=train_encoder,
        )
        training_set = validate_examples(examples)
        if dev is None:
            training_set, validation_set = split_validation(training_set, self.seed)
        else:
            validation_set = validate_examples(dev)
        generators: list = list(generator) if isinstance(generator, list | tuple) else [generator]
        if not generators:
            raise PromptlabError("Give at least one generator.")

        def run_training(_: Path | None) -> None:
            inputs = self.processor.prepare_inputs(training_set)
            validation_inputs = self.processor.prepare_inputs(validation_set)
            validations = []
            with open_reward_function(generators, training_set) as reward_function:

                def compute_validation_score() -> float:
                    contexts = generate_contexts(self.policy, self.processor, validation_inputs, max_tokens)
                    rewards = np.array(reward_function(validation_set, [context.text for context in contexts]))
                    validations.append([context.spans for context in contexts])
                    return -math.inf if np.isnan(rewards).all() else float(np.nanmean(rewards))

                trainer = RewardTrainer(self.policy, self.processor, settings)
                self.log["reward"] = trainer.train(inputs, reward_function, compute_validation_score, self.seed)
            steps = [metrics["step"] for metrics in self.log["reward"] if "dev" in metrics]
            self.log["validation"] = [
                {"step": step, "spans": [list(map(list, spans)) for spans in all_spans]}
                for step, all_spans in zip(steps, validations)
            ]

        self._run_stage(run_training, training_set, validation_set, generators, settings)
        validation_scores = [metrics["dev"] for metrics in self.log["reward"] if "dev" in metrics]
        if max(validation_scores) > validation_scores[0]:
            self.is_trained = True
        else:
            warnings.warn("Stage 2 did no better on dev, so the adapter is left as it was.", stacklevel=2)
        return self

    def save(self, directory: str | Path) -> None:
        """Save the weights, the settings, the models' revisions and the log.

        Args:
            directory: The destination.
        """
        info = {"settings": self.settings, "log": self.log, "is_trained": self.is_trained, **self.revisions}
        save_object(directory, "PRCA", info, self.weights)

    @classmethod
    def load(
        cls,
        directory: str | Path,
        *,
        model: str | Path | None = None,
        ranker: str | Path | None = None,
        window: int | None = None,
        device: devices.Device = None,
        dtype: str | None = None,
        cache: str | Path | None = None,
    ) -> Self:
        """Load a saved adapter, with the base model and the ranker at their saved revisions.

        Args:
            directory: What was given to `save`.
            model: Replaces the saved base model, for example one that has moved. Its revision is not checked.
            ranker: Replaces the saved ranker, in the same way.
            window: Replaces the saved window.
            device: The device, or None to choose one.
            dtype: Replaces the saved dtype.
            cache: A directory for the results of further training.
        """
        info, tensors = load_object(directory, "PRCA")
        overrides = {"model": model, "ranker": ranker, "window": window, "dtype": dtype}
        adapter = cls(
            **info["settings"] | {name: value for name, value in overrides.items() if value is not None},
            device=device,
            cache=cache,
            revision=None if model else info["revision"],
            ranker_revision=None if ranker else info["ranker_revision"],
        )
        expected_shapes = {name: weight.shape for name, weight in adapter.weights.items()}
        if {name: tensor.shape for name, tensor in tensors.items()} != expected_shapes:
            raise PromptlabError(f"The saved weights were trained on {info['settings']['model']}, not this model.")
        load_weights(adapter.weights, tensors)
        adapter.log = info["log"]
        adapter.is_trained = info["is_trained"]
        return adapter

    @torch.no_grad()
    def _compute_total_loss(self, batches: Sequence[Batch]) -> float:
        return float(sum(self.policy.compute_loss(move_batch(batch, self.processor.device)) for batch in batches))

    def _build_contexts(self, examples: Sequence[Example], max_tokens: int) -> list[Context]:
        check_counts(max_tokens=max_tokens)
        processor = self.processor
        processor.check_script(examples)
        contexts = [build_full_context(example.passages) for example in examples]
        lengths = self.count_tokens([context.text for context in contexts])
        long_indices = [index for index, length in enumerate(lengths) if length > max_tokens]
        long_examples = [examples[index] for index in long_indices]
        if self.is_trained:
            shortened = generate_contexts(self.policy, processor, processor.prepare_inputs(long_examples), max_tokens)
        else:
            shortened = build_ranked_contexts(long_examples, processor.ranker, self.tokenizer, max_tokens)
        for index, context in zip(long_indices, shortened):
            contexts[index] = context
        return contexts

    def _run_stage(self, run_training: Callable[[Path | None], None], *key_parts: object) -> None:
        """Call `run_training(checkpoint directory)`, unless the cache has its result. An error restores the weights."""
        initial_weights = copy_weights(self.weights)
        subclass = None if type(self) is PRCA else self  # only the user's `cache_key` identifies a subclass
        models = [self.policy.backbone, self.policy.dtype, self.revisions]
        key = find_cache_key(subclass, models, initial_weights, self.settings, *key_parts)
        result_directory = self.cache / "adapters" / key if self.cache and key else None
        saved = load_cached_object(result_directory, "PRCA")
        if saved:
            load_weights(self.weights, saved.tensors)
            self.log = saved.info["log"]
            return

        checkpoint_directory = None
        if key:
            checkpoint_directory = self.cache / "unfinished" / key if self.cache else get_unfinished_directory(key)
        try:
            with (
                devices.seed_rng(self.seed, self.processor.device),
                torch.enable_grad(),
                devices.explain_out_of_memory("Lower batch_size or window."),
            ):
                run_training(checkpoint_directory)
        except BaseException:
            load_weights(self.weights, initial_weights)
            raise
        finally:
            self.policy.requires_grad_(False).zero_grad()
        if result_directory:
            self.save(result_directory)


def _pair_inputs(questions: Iterable[str], passages: Iterable[Sequence[str]]) -> list[Example]:
    question_list = list(questions)
    passage_lists = list(passages)
    if isinstance(questions, str) or len(question_list) != len(passage_lists):
        raise PromptlabError("Give a list of questions, and for each of them a list of passages.")
    records = [{"question": question, "passages": texts} for question, texts in zip(question_list, passage_lists)]
    return validate_examples(records, answered=False)
