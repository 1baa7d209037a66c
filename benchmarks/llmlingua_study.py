"""LLMLingua-2 on the test questions of `promptlab reproduce prca-sizes`, with the same generator and token budget.

python -m benchmarks.llmlingua_study --out data

It deletes words, and does not read the question. Of its two models this takes the one nearer to the adapter's size.
"""

import time
from importlib.metadata import version
from types import SimpleNamespace
from unittest import mock

from benchmarks.studies import run_study
from promptlab.experiments.profiles import Profile
from promptlab.experiments.reproduce import Row, Settings, Study, Trial
from promptlab.experiments.studies import prca as studies
from promptlab.models.loading import get_revision
from promptlab.models.tokenization import tokenize, truncate_text
from promptlab.prca import PRCA, join_passages, validate_examples

MODEL = "microsoft/llmlingua-2-bert-base-multilingual-cased-meetingbank"
VARIANTS = {"LLMLingua-2": {"contexts": MODEL}}


def list_trials(profile: Profile) -> list[Trial]:
    return studies.list_trials(profile, VARIANTS, [("squad", studies.LARGE_T5)])


def identify_inputs(settings: Settings) -> list[object]:
    return [studies.identify_inputs(settings), get_revision(MODEL), version("llmlingua")]


def measure_trial(settings: Settings) -> Row:
    import llmlingua

    test = validate_examples(studies.load_study_questions(settings).test)
    adapter = PRCA(settings["model"])
    # It would count its budget in GPT-3.5's tokens. Every other row of the table counts the adapter's.
    counter = SimpleNamespace(encode=lambda text: tokenize(adapter.tokenizer, [text])[0])
    with mock.patch("tiktoken.encoding_for_model", return_value=counter):
        options = {"device_map": adapter.model.device.type, "model_config": {"trust_remote_code": False}}
        compressor = llmlingua.PromptCompressor(settings["contexts"], use_llmlingua2=True, **options)
    # It runs in the adapter's dtype, and passes its scores to numpy, which has no bfloat16.
    compressor.model.to(adapter.policy.dtype).classifier.register_forward_hook(lambda _, __, scores: scores.float())
    start_time = time.monotonic()
    results = [compressor.compress_prompt(text, target_token=studies.MAX_TOKENS) for text in join_passages(test)]
    contexts = [truncate_text(adapter.tokenizer, result["compressed_prompt"], studies.MAX_TOKENS) for result in results]
    details = {"compress_seconds": (time.monotonic() - start_time) / len(test), "llmlingua": version("llmlingua")}
    return studies.score_contexts(test, contexts, settings["reader"], adapter) | details


STUDY = Study(list_trials, measure_trial, identify_inputs, "python -m benchmarks.llmlingua_study")

if __name__ == "__main__":
    run_study("llmlingua", __doc__, STUDY)
