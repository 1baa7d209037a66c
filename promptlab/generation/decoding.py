"""Generating token ids and texts for a list of requests."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from promptlab.core.batching import get_batch_limits
from promptlab.core.cache import ResultCache, compute_cache_key, compute_digest
from promptlab.core.devices import explain_out_of_memory
from promptlab.core.errors import PromptlabError
from promptlab.core.progress import create_progress_bar
from promptlab.generation.sampling import Constraint, Request, SamplingParams, TokenSampler
from promptlab.models.base import Adapter, TextModel
from promptlab.models.reasoning import find_open_tag, strip_reasoning
from promptlab.models.seq2seq import EncoderOutput, Seq2SeqLM

MAX_SAMPLER_TOKENS = 2**22  # the sampler holds a row for each request, so a long list is generated in chunks
MAX_TAG_TOKENS = 16
PROMPT_LENGTH_STEP = 64  # prompts whose lengths differ by less count as similar


class Completion(NamedTuple):
    """One generated text.

    Args:
        text: The text, without any reasoning block.
        token_count: The number of generated tokens, without the end token.
        finished: False if `max_new_tokens` cut it off.
    """

    text: str
    token_count: int
    finished: bool


def generate_token_ids(
    model: TextModel,
    requests: Sequence[Request],
    params: SamplingParams,
    *,
    adapters: Sequence[Adapter] = (),
    batch_size: int | None = None,
    constraint: Constraint | None = None,
    encoder_output: EncoderOutput | None = None,
) -> Iterator[tuple[int, list[int]]]:
    """Yield (request index, generated token ids with the end token) as each request finishes.

    Args:
        model: The model.
        requests: The prompts, in the order in which they start.
        params: The decoding settings.
        adapters: The adapters that the requests' strengths refer to.
        batch_size: The most sequences at once. The default depends on the device.
        constraint: Limits the tokens of a `Seq2SeqLM`.
        encoder_output: For a `Seq2SeqLM`, the encoded prompts, with a row for each request.
    """
    for index, token_ids, _ in _generate(model, requests, params, adapters, batch_size, constraint, encoder_output):
        yield index, token_ids


def generate_completions(
    model: TextModel,
    requests: Sequence[Request],
    params: SamplingParams,
    *,
    adapters: Sequence[Adapter] = (),
    adapter_keys: Sequence[str] = (),
    batch_size: int | None = None,
    cache: ResultCache | None = None,
) -> list[Completion]:
    """Return a completion for each request, in order. Equal requests and cached ones are not computed again.

    Args:
        model: The model.
        requests: The prompts.
        params: The decoding settings.
        adapters: The adapters that the requests' strengths refer to.
        adapter_keys: Identify the adapters' weights. They are needed only with a cache.
        batch_size: The most sequences at once. The default depends on the device.
        cache: Gets each completion as soon as it is finished.
    """
    longest = max((len(request.input_ids) for request in requests), default=0)
    if longest + params.max_new_tokens > model.max_length:
        raise PromptlabError(
            f"A prompt of {longest} tokens and max_new_tokens={params.max_new_tokens} do not fit the model's "
            f"context window of {model.max_length}. Shorten the prompt or lower max_new_tokens."
        )
    settings_key = compute_cache_key(model, params)

    def compute_key(request: Request) -> str:
        active_adapters = [pair for pair in zip(adapter_keys or range(len(adapters)), request.strengths) if pair[1]]
        seed = request.seed if params.temperature else None
        return compute_digest([settings_key, request.input_ids, sorted(active_adapters), seed])

    def get_sort_key(key: str) -> tuple:
        """Neighbours get the same strengths, a similar length and, where there is one, a common prefix."""
        request = missing[key]
        return request.strengths, -(len(request.input_ids) // PROMPT_LENGTH_STEP), request.input_ids

    keys = list(map(compute_key, requests))
    cache = cache or ResultCache()
    missing = {key: request for key, request in zip(keys, requests) if key not in cache.entries}
    pending = sorted(missing, key=get_sort_key)
    chunk_size = max(1, MAX_SAMPLER_TOKENS // params.max_new_tokens)
    with create_progress_bar(len(pending), "generating") as bar:
        # A line break inside a reasoning block ends nothing, so such a request is generated again without that stop.
        for pass_params in (params, replace(params, one_line=False)):
            for start in range(0, len(pending), chunk_size):
                chunk = [missing[key] for key in pending[start : start + chunk_size]]
                for index, token_ids, stopped in _generate(model, chunk, pass_params, adapters, batch_size):
                    has_end_token = token_ids[-1] in model.stop_ids
                    open_tag = find_open_tag(model.decode_tokens(chunk[index].input_ids[-MAX_TAG_TOKENS:]))
                    text = open_tag + model.decode_tokens(token_ids[:-1] if has_end_token else token_ids)
                    answer = strip_reasoning(text)
                    if not (pass_params.one_line and stopped and not has_end_token and answer != text):
                        cache.add(pending[start + index], [answer, len(token_ids) - stopped, stopped])
                        bar.update()
            pending = [key for key in pending if key not in cache.entries]
    return [Completion(*cache.entries[key]) for key in keys]


def _generate(
    model: TextModel,
    requests: Sequence[Request],
    params: SamplingParams,
    adapters: Sequence[Adapter],
    batch_size: int | None,
    constraint: Constraint | None = None,
    encoder_output: EncoderOutput | None = None,
) -> Iterator[tuple[int, list[int], bool]]:
    """Yield (request index, token ids, whether it stopped by itself)."""
    if not requests:
        return
    prompts, strengths, seeds = zip(*requests)
    with explain_out_of_memory("Lower batch_size or max_new_tokens."):
        sampler = TokenSampler(model, seeds, params, constraint)
        if encoder_output is not None and isinstance(model, Seq2SeqLM):
            finished_batches = model.generate_encoded(encoder_output, sampler)
        else:
            batch_size = batch_size or get_batch_limits(model.device).sequences
            finished_batches = model.generate(prompts, sampler, batch_size, adapters, strengths)
        for indices in finished_batches:
            for index, (token_ids, stopped) in zip(indices, sampler.get_outputs(indices)):
                yield index, token_ids, stopped
