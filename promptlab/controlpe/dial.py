"""The ControlPE class: a frozen chat model and any number of named dials."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import pandas as pd
import torch
from torch import Tensor

from promptlab.controlpe import modeling, peft_files, templates
from promptlab.controlpe.calibration import Calibration, Metric, calibrate_strength, get_passages
from promptlab.controlpe.conversations import Conversation, expand_conversations
from promptlab.controlpe.modeling import Dial
from promptlab.controlpe.pairs import collate_examples, get_setting, get_template, remove_reasoning, tokenize_pairs
from promptlab.controlpe.templates import PLAIN_TEMPLATE, RESULT_COLUMNS, Questions, convert_to_table
from promptlab.core.cache import ResultCache, compute_cache_key, compute_digest
from promptlab.core.devices import Device
from promptlab.core.errors import PromptlabError, build_name_error, check_counts, check_number
from promptlab.core.progress import print_notice
from promptlab.core.storage import load_cached_object, load_object, save_object
from promptlab.generation.decoding import generate_completions
from promptlab.generation.sampling import Request, SamplingParams
from promptlab.models.causal import CausalLM
from promptlab.training import trainer

MAX_ANSWERS = 2_000_000  # in one sweep
LOSSES = ("cross_entropy", "kl")


class ControlPE:
    """Turn a prompt into a dial: `distill` its effect, `train` a LoRA on that, then `generate` at any strength.

    Args:
        model: A chat model's hub name or directory.
        seed: The seed of the LoRA's initialization, the training order and sampling.
        device: The device. The default is CUDA, then MPS, then the CPU.
        dtype: "float32", "bfloat16" or "float16". The default depends on the device.
        cache: A directory where answers and trained dials are saved as they are made, and then reused.
        batch_size: The number of answers that are decoded together.
        revision: A hub commit, or the digest that a local directory must have.
    """

    def __init__(
        self,
        model: str | Path,
        *,
        seed: int = 0,
        device: Device = None,
        dtype: str | None = None,
        cache: str | Path | None = None,
        batch_size: int | None = None,
        revision: str | None = None,
    ) -> None:
        if batch_size is not None:
            check_counts(batch_size=batch_size)
        self.causal_lm = CausalLM(model, device, dtype, revision=revision)
        if not self.causal_lm.has_chat_template:
            raise PromptlabError(f"{model} has no chat template. Choose an instruction-tuned (chat) model.")
        self.model = self.causal_lm.model
        self.tokenizer = self.causal_lm.tokenizer
        self.dials: dict[str, Dial] = {}
        self.seed = seed
        self.batch_size = batch_size
        self.cache = Path(cache).expanduser() if cache else None
        self._answer_cache = ResultCache(self.cache / "answers") if self.cache else None
        self._adapter_directories: dict[Dial, Path] = {}  # the inputs of `load_adapter`

    def distill(
        self,
        questions: Questions,
        prompt: str,
        *,
        template: str = PLAIN_TEMPLATE,
        system_prompt: str = "",
        max_new_tokens: int = 256,
    ) -> pd.DataFrame:
        """Step 1. Return the model's own answers with the prompt, y* = f(template, prompt, x), one pair a row.

        A reply with no text outside its reasoning block is dropped, with a warning. If `max_new_tokens` cut
        any answers off, their number is printed.

        Args:
            questions: Strings, dicts, a DataFrame or a `datasets.Dataset`. A conversation is {"messages": [...]}.
            prompt: The instruction whose effect is distilled.
            template: The task's wording. The prompt goes at {prompt}, or at the end.
            system_prompt: The system message of the questions that have none. It is saved with the dial.
            max_new_tokens: The maximum length of an answer.
        """
        if not isinstance(prompt, str) or not prompt.strip():
            raise PromptlabError("Give the prompt to distill, such as prompt='Answer in one short sentence.'")
        answers = self.sweep(
            questions,
            prompt=prompt,
            template=template,
            system_prompt=system_prompt or "",
            max_new_tokens=max_new_tokens,
        )
        truncated_count = len(answers) - answers["finished"].sum()
        if truncated_count:
            print_notice(
                f"{truncated_count:,} of {len(answers):,} answers were cut off at max_new_tokens={max_new_tokens}."
            )
        pairs = remove_reasoning(answers).reset_index(drop=True)
        pairs = pairs.assign(template=templates.validate_template(template), prompt=prompt)
        return pairs.assign(default_system_prompt=system_prompt) if system_prompt else pairs

    def train(
        self,
        name: str,
        pairs: Questions,
        *,
        rank: int = 16,
        alpha: float = 32,
        targets: Sequence[str] | None = None,
        epochs: int = 2,
        batch_size: int = 16,
        learning_rate: float = 1e-3,
        loss: str = "cross_entropy",
    ) -> Dial:
        """Step 2. Train a new LoRA to give the pairs' answers without the prompt, and keep it as a dial.

        Args:
            name: The dial's name.
            pairs: What `distill` returned, or any rows with a question and an `answer`.
            rank: The LoRA's rank.
            alpha: Sets the LoRA's scale, alpha / rank.
            targets: The names of the layers to adapt. The default is peft's for the architecture.
            epochs: The number of passes over the pairs.
            batch_size: The number of pairs in a step.
            learning_rate: AdamW's peak learning rate.
            loss: "cross_entropy" on the answers, or "kl": the KL divergence from the next-token distribution of the
                base model with the pairs' `prompt`, at every token of the answers.
        """
        _check_dial_name(name)
        check_counts(rank=rank, epochs=epochs, batch_size=batch_size)
        if loss not in LOSSES:
            raise build_name_error("loss", loss, LOSSES)
        table = convert_to_table(pairs)
        examples = tokenize_pairs(self.causal_lm, table, with_teacher=loss == "kl")
        step_count = trainer.count_steps(epochs, len(examples), batch_size)
        arguments = trainer.TrainingArguments(step_count, batch_size, learning_rate, self.seed)
        lora = modeling.create_lora(self.causal_lm, rank, check_number("alpha", alpha), targets, self.seed)
        prompt = str(table.iloc[0].get("prompt", ""))
        system_prompt = get_setting(table, "default_system_prompt")
        dial = Dial(self.causal_lm, lora, get_template(table), prompt, system_prompt=system_prompt)
        key = compute_cache_key(self.causal_lm, examples, arguments, dial, _describe_dial(dial), loss)
        directory = self.cache / "dials" / key if self.cache else None
        saved = load_cached_object(directory, "dial")
        if saved:
            dial = self._restore_dial(saved.info, saved.tensors)
        else:
            max_length = max(example.input_length for example in examples)
            dial.losses = trainer.train(
                dial,
                lambda indices, _: collate_examples([examples[i] for i in indices], self.causal_lm.device, max_length),
                [example.group or index for index, example in enumerate(examples)],
                arguments,
                parameters=modeling.get_lora_weights(lora),
                scale_loss=self.causal_lm.dtype == torch.float16,
                checkpoint_directory=directory / "checkpoint" if directory else None,
                capture=self.causal_lm.supports_cuda_graphs,
            )
            if directory:
                save_object(directory, "dial", _describe_dial(dial), modeling.get_lora_weights(lora))
        self.dials[name] = dial
        return dial

    def generate(
        self,
        questions: Questions,
        strengths: Mapping[str, float] | None = None,
        *,
        max_new_tokens: int = 256,
        temperature: float = 0.0,
        prompt: str = "",
        template: str | None = None,
        system_prompt: str | None = None,
    ) -> list[str]:
        """Step 3. Return the answers under the weights W = W₀ + Σ λ·ΔW.

        Args:
            questions: Strings, dicts, a DataFrame or a `datasets.Dataset`. A conversation is {"messages": [...]}.
            strengths: λ by the dial's name. A dial that is not named is off.
            max_new_tokens: The maximum length of an answer.
            temperature: The sampling temperature. 0 is greedy decoding.
            prompt: An instruction to add as text, for comparison with a dial.
            template: The task's wording. The default is the dials' own.
            system_prompt: The system message of the questions that have none. The default is the dials' own.
        """
        setting = self._validate_setting(strengths)
        answers = self.sweep(
            questions,
            setting,
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            prompt=prompt,
            template=template,
            system_prompt=system_prompt,
        )
        return answers["answer"].tolist()

    def sweep(
        self,
        questions: Questions,
        strengths: Mapping[str, Iterable[float] | float] | None = None,
        *,
        max_new_tokens: int = 256,
        temperature: float = 0.0,
        prompt: str = "",
        template: str | None = None,
        system_prompt: str | None = None,
    ) -> pd.DataFrame:
        """Answer every question at every combination of the strengths, in one continuous batch.

        Args:
            questions: Strings, dicts, a DataFrame or a `datasets.Dataset`. A conversation is {"messages": [...]}.
            strengths: One or several values of λ, by the dial's name. A dial that is not named is off.
            max_new_tokens: The maximum length of an answer.
            temperature: The sampling temperature. 0 is greedy decoding.
            prompt: An instruction to add as text, for comparison with a dial.
            template: The task's wording. The default is the dials' own.
            system_prompt: The system message of the questions that have none. The default is the dials' own.

        Returns:
            The questions' columns, one for each dial, `answer`, `tokens`, `finished` and `row` (the question's index).
        """
        params = SamplingParams(max_new_tokens, temperature)
        grid = self._validate_grid(strengths)
        template = self._choose_template(template, grid)
        if system_prompt is None:
            system_prompt = self._get_shared_setting("system_prompt", "", grid)
        table = expand_conversations(convert_to_table(questions), templates.get_fields(template))
        if math.prod(map(len, grid.values())) * max(1, len(table)) > MAX_ANSWERS:
            raise PromptlabError(f"A sweep holds at most {MAX_ANSWERS:,} answers. Use fewer strengths or questions.")
        settings = list(itertools.product(*grid.values()))
        conversations = templates.format_conversations(table, template, prompt, system_prompt)
        prompts = self.causal_lm.encode_conversations(conversations)
        seeds = _derive_seeds(self.seed, conversations)
        requests = [Request(ids, setting, seed) for setting in settings for ids, seed in zip(prompts, seeds)]
        completions = generate_completions(
            self.causal_lm,
            requests,
            params,
            adapters=[self.dials[name].lora for name in grid],
            adapter_keys=[self.dials[name].cache_key for name in grid],
            batch_size=self.batch_size,
            cache=self._answer_cache,
        )
        rows = list(range(len(table))) * len(settings)
        inputs = table.rename(columns={name: f"given_{name}" for name in (*RESULT_COLUMNS, *grid)})
        strength_columns = pd.DataFrame([request.strengths for request in requests], columns=list(grid))
        outputs = pd.DataFrame(completions, columns=["answer", "tokens", "finished"]).assign(row=rows)
        return pd.concat([inputs.iloc[rows].reset_index(drop=True), strength_columns, outputs], axis=1)

    def calibrate(
        self,
        name: str,
        questions: Questions,
        metric: Metric = "tokens",
        *,
        target: float | None = None,
        at_most: float | None = None,
        at_least: float | None = None,
        strengths: Iterable[float] = (0, 0.5, 1),
        others: Mapping[str, float] | None = None,
        max_new_tokens: int = 256,
        temperature: float = 0.0,
        prompt: str = "",
        template: str | None = None,
        system_prompt: str | None = None,
    ) -> Calibration:
        """Find the strength at which a metric's mean meets a goal. Give one of `target`, `at_most` and `at_least`.

        Args:
            name: The dial to calibrate.
            questions: The calibration questions. Those that share a passage are resampled together.
            metric: "tokens", "words" or a function of one answer.
            target: The goal for the mean.
            at_most: The limit for the mean's one-sided 95% upper bound.
            at_least: The limit for the mean's one-sided 95% lower bound.
            strengths: The first strengths to measure, and the limits of the search.
            others: Fixed strengths of other dials, by name.
            max_new_tokens: The maximum length of an answer.
            temperature: The sampling temperature. 0 is greedy decoding.
            prompt: An instruction to add as text.
            template: The task's wording. The default is the dials' own.
            system_prompt: The system message of the questions that have none. The default is the dials' own.
        """
        table = convert_to_table(questions)
        fixed = self._validate_setting(others)
        grid = self._validate_grid({name: strengths})[name]
        template = self._choose_template(template, [*fixed, name])

        def generate_answers(strength: float) -> pd.DataFrame:
            setting = {**fixed, name: strength}
            return self.sweep(
                table,
                setting,
                max_new_tokens=max_new_tokens,
                temperature=temperature,
                prompt=prompt,
                template=template,
                system_prompt=system_prompt,
            )

        passages = get_passages(expand_conversations(table, templates.get_fields(template)), template)
        result = calibrate_strength(generate_answers, passages, metric, grid, target, at_most, at_least)
        return replace(result, curve=result.curve.rename_axis(name))

    def export(self, directory: str | Path, strengths: Mapping[str, float], *, merged: bool = False) -> Path:
        """Write dials at fixed strengths as one peft adapter, with a README, and return its directory.

        Args:
            directory: The destination. Only an earlier export of the same kind is replaced.
            strengths: λ by the dial's name.
            merged: Whether to write a whole model, with the updates added to its weights, instead.
        """
        directory = Path(directory).expanduser()
        setting = self._validate_setting(strengths)
        if not setting:
            raise PromptlabError("Name at least one dial to export, such as {'short': 0.6}.")
        for name in setting:
            if self._adapter_directories.get(self.dials[name]) == directory.resolve():
                raise PromptlabError(f"{directory} already holds the adapter {name!r}. Export to a new directory.")
        peft_files.export_dials(directory, self.causal_lm, self.dials, setting, merged)
        return directory

    def load_adapter(
        self, name: str, directory: str | Path, *, template: str | None = None, check_base: bool = True
    ) -> Dial:
        """Load a peft LoRA adapter as a dial, with the system prompt that `export` recorded, if any.

        Args:
            name: The dial's name.
            directory: The adapter's directory.
            template: The task's wording. The default is the one that `export` recorded, or the bare question.
            check_base: False accepts an adapter that names another base model or revision.
        """
        _check_dial_name(name)
        directory = Path(directory).expanduser()
        lora, saved_template, system_prompt = peft_files.read_adapter(directory, self.causal_lm, check_base)
        template = templates.validate_template(template or saved_template)
        dial = Dial(self.causal_lm, lora, template, system_prompt=system_prompt)
        self.dials[name] = dial
        self._adapter_directories[dial] = directory.resolve()
        return dial

    def save(self, directory: str | Path) -> None:
        """Save every dial with its template and system prompt. The base model is recorded by name and revision.

        Args:
            directory: The destination.
        """
        info = {"model": self.causal_lm.name, "revision": self.causal_lm.revision, "seed": self.seed}
        dials = {name: _describe_dial(dial) for name, dial in self.dials.items()}
        tensors: dict[str, Tensor] = {}
        for name, dial in self.dials.items():
            # Cloned, since safetensors refuses shared memory and one dial may have two names.
            weights = modeling.get_lora_weights(dial.lora, f"{name}/")
            tensors |= {key: weight.clone() for key, weight in weights.items()}
        save_object(directory, "ControlPE", info | {"dials": dials}, tensors)

    @classmethod
    def load(
        cls,
        directory: str | Path,
        *,
        model: str | Path | None = None,
        seed: int | None = None,
        device: Device = None,
        dtype: str | None = None,
        cache: str | Path | None = None,
        batch_size: int | None = None,
    ) -> Self:
        """Load what `save` wrote, on the revision of the base model that it recorded.

        Args:
            directory: What was given to `save`.
            model: Another base model, or the new location of one that has moved. Its revision is not checked.
            seed: Replaces the saved seed.
            device: As for the constructor.
            dtype: As for the constructor.
            cache: As for the constructor.
            batch_size: As for the constructor.
        """
        info, tensors = load_object(directory, "ControlPE")
        self = cls(
            model or info["model"],
            seed=info["seed"] if seed is None else seed,
            device=device,
            dtype=dtype,
            cache=cache,
            batch_size=batch_size,
            revision=None if model else info["revision"],
        )
        self.dials = {name: self._restore_dial(saved, tensors, f"{name}/") for name, saved in info["dials"].items()}
        return self

    def _restore_dial(self, info: Mapping[str, Any], tensors: Mapping[str, Tensor], prefix: str = "") -> Dial:
        lora = modeling.load_lora(self.causal_lm, tensors, info["scales"], prefix)
        return Dial(self.causal_lm, lora, info["template"], info["prompt"], info["losses"], info["system_prompt"])

    def _validate_grid(self, strengths: Mapping[str, Iterable[float] | float] | None) -> dict[str, list[float]]:
        """Return each named dial's distinct strengths."""
        if strengths is not None and not isinstance(strengths, Mapping):
            raise PromptlabError(f"Give strengths by the dial's name, such as {{'short': 0.5}}, not {strengths!r}.")
        grid = {}
        for name, values in (strengths or {}).items():
            if name not in self.dials:
                raise build_name_error("dial", name, self.dials)
            listed = values if isinstance(values, Iterable) and not isinstance(values, str) else [values]
            grid[name] = list(dict.fromkeys(check_number(f"A strength of {name!r}", value) for value in listed))
            if not grid[name]:
                raise PromptlabError(f"The list of strengths for {name!r} is empty. Give at least one.")
        return grid

    def _validate_setting(self, strengths: Mapping[str, float] | None) -> dict[str, float]:
        """Return each named dial's one strength."""
        grid = self._validate_grid(strengths)
        if any(len(values) > 1 for values in grid.values()):
            raise PromptlabError("Give one strength for each dial here; `sweep` takes lists.")
        return {name: values[0] for name, values in grid.items()}

    def _choose_template(self, template: str | None, names: Iterable[str]) -> str:
        if template is not None:
            return templates.validate_template(template)
        return self._get_shared_setting("template", PLAIN_TEMPLATE, names)

    def _get_shared_setting(self, attribute: str, default: str, names: Iterable[str]) -> str:
        """Return the one value, other than the default, that the named dials have. With no names, all dials count."""
        values = {getattr(self.dials[name], attribute) for name in list(names) or self.dials} - {default}
        if len(values) > 1:
            raise PromptlabError(f"The dials have different {attribute}s: {sorted(values)}. Choose with {attribute}=.")
        return values.pop() if values else default


def _check_dial_name(name: str) -> None:
    reserved = ("question", *RESULT_COLUMNS)
    if not isinstance(name, str) or not name or name in reserved:
        raise PromptlabError(f"A dial's name must be a string other than {', '.join(reserved)}; got {name!r}.")


def _describe_dial(dial: Dial) -> dict[str, Any]:
    settings = {"template": dial.template, "prompt": dial.prompt, "system_prompt": dial.system_prompt}
    return settings | {"losses": dial.losses, "scales": modeling.get_lora_scales(dial.lora)}


def _derive_seeds(seed: int, conversations: Sequence[Conversation]) -> list[str]:
    """Return a sampling seed for each question. It is independent of the batch, and differs for each repetition."""
    counts: Counter[str] = Counter()
    seeds = []
    for messages in conversations:
        counts[str(messages)] += 1
        history = messages[:-1] or None  # None keeps the released seeds
        seeds.append(compute_digest(seed, messages[-1]["content"], history, counts[str(messages)]))
    return seeds
