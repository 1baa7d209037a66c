"""ControlPE's experiments that are too long for a notebook, as studies.

A run answers the test questions once: at a strength, with the prompt, or at a strength that is calibrated on other
questions. Its row keeps every answer with its metrics, so the intervals are over questions and there is one seed.
"""

import dataclasses
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import pandas as pd

from promptlab.controlpe.data import load_document_questions, load_instructions, load_word_problems
from promptlab.controlpe.dial import ControlPE
from promptlab.controlpe.reasoning import score_solutions
from promptlab.controlpe.refusal import classify_refusal, score_refusals
from promptlab.controlpe.templates import PLAIN_TEMPLATE
from promptlab.core import paths
from promptlab.core.cache import compute_digest
from promptlab.data.sources import get_data_origin
from promptlab.evaluation.intervals import compute_mean_interval
from promptlab.evaluation.metrics import compute_fact_recall, compute_repetition
from promptlab.experiments.profiles import Profile
from promptlab.experiments.reproduce import Row, Settings, Study, Trial
from promptlab.experiments.scoring import get_model_revisions

SEED = 0
REFUSAL = "Not mentioned."
# The arguments of `distill`, with the notebooks' prompts and templates.
BREVITY = {"prompt": "Answer in one short sentence.", "template": PLAIN_TEMPLATE}
REFUSING = {
    "prompt": f'If the answer is not mentioned in the passage, say "{REFUSAL}" Otherwise give the answer.',
    "template": "Passage: {passage}\n\nQuestion: {question}",
    "max_new_tokens": 32,
}
REASONING = {
    "prompt": "Actually, think it through step by step and explain how you get there.",
    "template": "{question}\n\nGive only the final answer.",
    "max_new_tokens": 32,
}
CONVERSATION = [
    {"role": "system", "content": "You are the help desk of a public library. Be friendly and thorough."},
    {"role": "user", "content": "When do you close today?"},
    {"role": "assistant", "content": "We are open until six this evening, and you are welcome any time before then."},
]
LOADERS = {"instructions": load_instructions, "documents": load_document_questions, "problems": load_word_problems}
SUMMARY_FORMATS = {
    "instructions": {"tokens": ".1f"},
    "documents": {"recall": ".0%", "false_refusals": ".0%"},
    "problems": {"correct": ".0%", "tokens": ".0f"},
}
PROMPTED = "with the prompt"


@dataclasses.dataclass(frozen=True)
class _Questions:
    """The first `count` rows of a split."""

    kind: str
    data: str
    split: str
    count: int
    answerable_only: bool = False
    history: list[dict[str, str]] = dataclasses.field(default_factory=list)

    def load(self) -> pd.DataFrame:
        table = getattr(LOADERS[self.kind](self.data, SEED), self.split)
        table = (table[table["answerable"]] if self.answerable_only else table).head(self.count)
        if self.history:
            messages = [[*self.history, {"role": "user", "content": question}] for question in table["question"]]
            return table.assign(messages=messages)
        return table


@dataclasses.dataclass(frozen=True)
class _Run:
    """A dial's recipe and its test. `strength` is a number, PROMPTED, or the goal for `calibrate`."""

    model: str
    pairs: _Questions
    distill: Mapping[str, Any]
    train: Mapping[str, Any]
    test: _Questions
    max_new_tokens: int
    strength: float | str | Mapping[str, Any] = 1
    calibration: _Questions | None = None
    temperature: float = 0.0

    def create_trial(self, row: str, column: str, profile: Profile, **changes: Any) -> Trial:
        settings = dataclasses.asdict(dataclasses.replace(self, **changes))
        if profile.name == "smoke":
            limit = {"max_new_tokens": profile.controlpe.max_new_tokens}
            settings |= limit | {"distill": settings["distill"] | limit}
            settings["cell"] = [row, column]  # the limits make some trials equal, and each needs its own key
            for name in filter(settings.get, ("pairs", "test", "calibration")):
                settings[name] |= {"data": "bundled", "count": min(settings[name]["count"], profile.controlpe.n_train)}
        return Trial(row, column, settings | {"seed": SEED, "source": get_data_origin()})


@lru_cache(maxsize=1)
def _load_model(name: str, revision: str, cache: str) -> ControlPE:
    """The runs of a study share the model, and the answers and dials in the cache."""
    return ControlPE(name, seed=SEED, cache=cache, revision=revision)


def _identify_inputs(settings: Settings) -> list[object]:
    tables = [_Questions(**settings[name]).load() for name in ("pairs", "test", "calibration") if settings[name]]
    return [compute_digest(*(table.to_json() for table in tables)), *get_model_revisions(settings)]


def _measure(settings: Settings) -> Row:
    dial = _load_model(settings["model"], *get_model_revisions(settings), str(paths.USER_CACHE / "studies"))
    test = _Questions(**settings["test"])
    decoding = {name: settings[name] for name in ("max_new_tokens", "temperature")}
    decoding["template"] = settings["distill"]["template"]
    strength = settings["strength"]
    if strength in (0, PROMPTED):
        answers = dial.sweep(test.load(), prompt=settings["distill"]["prompt"] if strength else "", **decoding)
        strength = None if strength else 0
    else:
        pairs = dial.distill(_Questions(**settings["pairs"]).load(), **settings["distill"])
        dial.train("dial", pairs, **settings["train"])
        if isinstance(strength, Mapping):
            metric = _is_refusal if test.kind == "documents" else "tokens"
            questions = _Questions(**settings["calibration"]).load()
            strength = dial.calibrate("dial", questions, metric, **strength, **decoding).strength
        answers = dial.sweep(test.load(), {"dial": strength}, **decoding)
    scores = _score_answers(answers, test.kind)
    formats = SUMMARY_FORMATS[test.kind].items()
    return {
        "summary": ", ".join(f"{name} {compute_mean_interval(scores[name]):{spec}}" for name, spec in formats),
        "strength": strength,
        "answers": scores.astype(object).where(scores.notna(), None).to_dict("list"),
    }


def _is_refusal(answer: str) -> bool:
    return classify_refusal(answer, REFUSAL) != "none"


def _score_answers(answers: pd.DataFrame, kind: str) -> pd.DataFrame:
    """Return the answers with their metrics, and without the questions, which belong to their data sets."""
    if kind == "documents":
        scores = score_refusals(answers, REFUSAL)[["refused", "explicit", "recall", "false_refusals", "accuracy"]]
    elif kind == "problems":
        scores = score_solutions(answers)[["correct"]]
    else:
        facts_kept = list(map(compute_fact_recall, answers["answer"], answers["facts"]))
        scores = pd.DataFrame({"facts_kept": facts_kept, "repetition": answers["answer"].map(compute_repetition)})
    return pd.concat([answers[["answer", "tokens", "finished"]], scores], axis=1)


def _describe_brevity(profile: Profile) -> _Run:
    size = profile.controlpe
    pairs = _Questions("instructions", "bundled", "train", size.n_train)
    test = _Questions("instructions", "bundled", "test", size.n_test)
    distill = BREVITY | {"max_new_tokens": size.max_new_tokens}
    return _Run(size.chat_model, pairs, distill, size.training, test, size.max_new_tokens)


def _describe_refusal(profile: Profile, model: str, test_count: int) -> _Run:
    size = profile.controlpe
    pairs = _Questions("documents", "squad", "train", size.n_train)
    test = _Questions("documents", "squad", "test", test_count)
    return _Run(model, pairs, REFUSING, size.training, test, max_new_tokens=32)


def _describe_reasoning(profile: Profile) -> _Run:
    size = profile.controlpe
    pairs = _Questions("problems", "bundled", "calibration", size.n_reasoning_train)
    test = _Questions("problems", "bundled", "test", 200)
    return _Run(size.reasoning_model, pairs, REASONING, size.brief_training | {"loss": "kl"}, test, size.max_new_tokens)


def _limit_search(profile: Profile, goal: dict[str, float], cpu_strengths: list[float]) -> Mapping[str, Any]:
    """Return the arguments of `calibrate`. At `cpu`, a range that is known to contain the goal saves sweeps."""
    if profile.name == "smoke":  # its few short answers meet no real goal
        return {"at_least": -1e6}
    return goal | {"strengths": cpu_strengths if profile.name == "cpu" else [0, 0.5, 1]}


def _list_refusal_trials(profile: Profile) -> list[Trial]:
    run = _describe_refusal(profile, profile.controlpe.study_model, 3 * profile.controlpe.n_documents // 4)
    questions = _Questions("documents", "squad", "calibration", 120, answerable_only=True)
    goal = {"strength": _limit_search(profile, {"at_most": 0.15}, [0.5, 0.75]), "calibration": questions}
    deceptive = _Questions("documents", "squad_v2", "test", 60)
    return [
        run.create_trial(PROMPTED, "training questions", profile, strength=PROMPTED, test=run.pairs),
        run.create_trial("plain", "wrong passage", profile, strength=0),
        run.create_trial("calibrated", "wrong passage", profile, **goal),
        run.create_trial("full LoRA", "wrong passage", profile),
        run.create_trial("calibrated", "SQuAD 2.0", profile, **goal, test=deceptive),
    ]


def _list_gsm8k_trials(profile: Profile) -> list[Trial]:
    size = profile.controlpe
    run = dataclasses.replace(
        _describe_reasoning(profile),
        model=size.study_model,
        pairs=_Questions("problems", "gsm8k", "calibration", size.n_reasoning_train * 3 // 4),
        train=size.training | {"loss": "kl", "epochs": 1, "batch_size": max(1, size.batch_size // 4)},
        test=_Questions("problems", "gsm8k", "test", 200),
        distill=REASONING | {"max_new_tokens": 256},
        max_new_tokens=256,
    )
    strengths = {"plain": 0, "full LoRA": 1}
    return [run.create_trial(row, "GSM8K", profile, strength=value) for row, value in strengths.items()]


def _list_loss_trials(profile: Profile) -> list[Trial]:
    runs = {
        "brevity": _describe_brevity(profile),
        "refusal": _describe_refusal(profile, profile.controlpe.chat_model, profile.controlpe.n_documents),
        "reasoning": _describe_reasoning(profile),
    }
    trials = []
    for column, run in runs.items():
        trials.append(run.create_trial(PROMPTED, column, profile, strength=PROMPTED))
        for row, loss in {"cross-entropy": "cross_entropy", "KL": "kl"}.items():
            trials.append(run.create_trial(row, column, profile, train={**run.train, "loss": loss}))
    run = runs["reasoning"]
    more_pairs = dataclasses.replace(run.pairs, count=3 * run.pairs.count)
    no_template = REASONING | {"template": PLAIN_TEMPLATE}
    whole_answers = REASONING | {"max_new_tokens": run.max_new_tokens}
    return [
        *trials,
        run.create_trial("KL, whole answers", "reasoning", profile, distill=whole_answers),
        run.create_trial("the bare question", "reasoning", profile, distill=no_template, strength=0),
        run.create_trial("KL, three times the pairs", "reasoning", profile, pairs=more_pairs),
    ]


def _list_range_trials(profile: Profile) -> list[Trial]:
    run = _describe_brevity(profile)
    test = dataclasses.replace(run.test, count=profile.controlpe.n_sweep // 2)
    strengths = (-1, 0, 1, 2, 3, 5)
    trials = [run.create_trial(f"λ = {value}", "brevity", profile, strength=value, test=test) for value in strengths]
    return [*trials, run.create_trial("temperature 1", "brevity", profile, strength=0, test=test, temperature=1.0)]


def _list_conversation_trials(profile: Profile) -> list[Trial]:
    calibration, test = (
        _Questions("instructions", "bundled", split, 400, history=CONVERSATION) for split in ("calibration", "test")
    )
    goal = _limit_search(profile, {"target": 30}, [0.5, 0.75])
    changes = {"strength": goal, "calibration": calibration, "test": test}
    return [_describe_brevity(profile).create_trial("calibrated to 30 tokens", "in a conversation", profile, **changes)]


STUDIES = {
    "controlpe-refusal": Study(_list_refusal_trials, _measure, _identify_inputs),
    "controlpe-gsm8k": Study(_list_gsm8k_trials, _measure, _identify_inputs),
    "controlpe-loss": Study(_list_loss_trials, _measure, _identify_inputs),
    "controlpe-range": Study(_list_range_trials, _measure, _identify_inputs),
    "controlpe-conversation": Study(_list_conversation_trials, _measure, _identify_inputs),
}
