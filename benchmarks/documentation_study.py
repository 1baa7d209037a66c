"""How often a context keeps the answer, on real Markdown documentation that no adapter was trained on.

python -m benchmarks.documentation_study --out data

The documents are the READMEs of installed packages, at the versions in constraints.txt. A language model wrote the
questions. An answer is a short span of its README, often code, so it must be kept character for character.
"""

from importlib.metadata import metadata
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.studies import run_study
from promptlab.core.cache import compute_digest
from promptlab.experiments.profiles import Profile
from promptlab.experiments.reproduce import Row, Settings, Study, Trial
from promptlab.experiments.studies import prca as studies
from promptlab.prca import BM25, Example, split_document, validate_examples

QUESTIONS_FILE = Path(__file__).with_name("documentation_questions.jsonl")
ROWS = ["raw passages", "BM25, 64 tokens", "cross-encoder, 64 tokens", studies.RECIPE]


def load_examples(split: str, passage_count: int) -> list[Example]:
    """Retrieve each question's passages from its own README. A question whose answer is no longer there is dropped."""
    records = []
    for package, rows in (
        pd.read_json(QUESTIONS_FILE, lines=True, dtype=False).query("split == @split").groupby("package")
    ):
        readme = metadata(package).json["description"]
        retrieved = BM25(split_document(readme, package)).search(rows["question"], passage_count)
        records += [
            {"question": question, "passages": passages, "answers": [answer]}
            for question, answer, passages in zip(rows["question"], rows["answer"], retrieved)
            if answer in readme
        ]
    return validate_examples(records)


def list_trials(profile: Profile) -> list[Trial]:
    variants = studies.list_recipe_variants(profile)
    trials = studies.list_trials(profile, {name: variants[name] for name in ROWS}, [("squad", studies.LARGE_T5)])
    return [trial._replace(column="documentation") for trial in trials]


def identify_inputs(settings: Settings) -> list[object]:
    return [studies.identify_inputs(settings), compute_digest(load_examples("test", settings["k"]))]


def measure_trial(settings: Settings) -> Row:
    examples = load_examples("test", settings["k"])
    adapter = studies.train_adapter(settings)
    contexts = studies.build_contexts(settings, examples, adapter)
    is_kept = [int(example.answers[0] in context) for example, context in zip(examples, contexts)]
    return {"score": np.mean(is_kept), "each": is_kept, "tokens": np.mean(adapter.count_tokens(contexts))}


STUDY = Study(list_trials, measure_trial, identify_inputs, "python -m benchmarks.documentation_study")

if __name__ == "__main__":
    run_study("documentation", __doc__, STUDY)
