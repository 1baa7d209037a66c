"""A generator behind any server that implements OpenAI's chat completions protocol."""

import contextlib
import itertools
import json
import os
import random
import re
import threading
from collections.abc import Mapping
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import openai

from promptlab.core.cache import ResultCache, compute_cache_key
from promptlab.core.errors import PromptlabError, check_counts, check_number
from promptlab.core.progress import create_progress_bar
from promptlab.generation.base import Generator, IncompleteError, get_first_line
from promptlab.generation.sampling import SamplingParams
from promptlab.models.reasoning import strip_reasoning

CONTINUE_INSTRUCTION = "Continue the user's text from where it stops. Write only the continuation, on one line."
UNKNOWN_PARAMETER = re.compile(r"unsupported|unknown|unrecogni|unexpected|not (supported|permitted|allowed)|instead")
CONTENT_FILTER_CODES = ("content_filter", "content_policy_violation", "invalid_prompt")
# The first delay, which doubles at each retry. Four retries of a 429 outlast a rate limit's one-minute window.
RETRY_SECONDS = 0.5
RATE_LIMIT_RETRY_SECONDS = 4.0
MAX_RETRY_SECONDS = 120.0
REJECTION_STATUSES = (400, 403, 413, 422, 451)  # servers differ in how they refuse one prompt
MAX_INITIAL_REJECTIONS = 8


class _NoTextError(PromptlabError):
    """One prompt got no text. The other prompts are not affected."""


class _RejectedError(_NoTextError):
    """A request was rejected. If no other has succeeded, the cause is the set-up and not the prompt."""


class _MalformedResponseError(PromptlabError):
    """A response with status 200 is not a chat completion."""


class APIGenerator(Generator):
    """A generator that sends each prompt to an OpenAI-compatible server. The protocol has no `top_k`.

    Args:
        model: The model's name on the server.
        base_url: The server's URL, with any query string. The default is OPENAI_BASE_URL, or else OpenAI's.
        key_variable: The environment variable that holds the key. Without it, OPENAI_API_KEY is sent to the
            default server only.
        max_new_tokens: The most tokens in a reply. None means 64, or the default of a method such as UDG.
        temperature: The sampling temperature. None means 0, or the default of a method such as UDG.
        extra_body: More fields for each request.
        concurrency: The number of simultaneous requests.
        timeout: The seconds to wait for one response.
        retries: How many times a request is repeated after a transient failure.
        max_calls: The most requests in the object's lifetime, not counting retries. `calls` counts them.
        seed: Separates this generator's cached samples from those of another seed. It is not sent.
        cache: A directory that keeps the replies, so that none is paid for twice.
    """

    def __init__(
        self,
        model: str,
        base_url: str | None = None,
        *,
        key_variable: str | None = None,
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        extra_body: Mapping[str, Any] | None = None,
        concurrency: int = 8,
        timeout: float = 60.0,
        retries: int = 4,
        max_calls: int = 10_000,
        seed: int = 0,
        cache: str | Path | None = None,
    ) -> None:
        check_counts(concurrency=concurrency, max_calls=max_calls)
        check_number("timeout", timeout, minimum=1e-3)
        check_number("retries", retries, minimum=0)
        self._client = _create_client(base_url, key_variable, timeout)
        self._limit_parameter = "max_tokens"
        self._lock = threading.Lock()
        self.model = model
        self.server = self._client.base_url.host
        self.extra_body = dict(extra_body or {})
        self.concurrency = concurrency
        self.retries = retries
        self.max_calls = max_calls
        self.calls = 0
        self._has_succeeded = False
        model_key = [str(self._client.base_url), self._client.default_query, model, self.extra_body]
        super().__init__(model_key, max_new_tokens, temperature, None, seed, cache)

    def _generate(
        self, prompts: list[str], seeds: list[str], sampling: SamplingParams, plain: bool, cache: ResultCache
    ) -> list[str]:
        settings = [sampling.max_new_tokens, float(sampling.temperature), plain]
        keys = [compute_cache_key(settings, prompt, seed) for prompt, seed in zip(prompts, seeds)]
        missing = {key: prompt for key, prompt in zip(keys, prompts) if key not in cache.entries}
        if self.calls + len(missing) > self.max_calls:
            raise PromptlabError(
                f"This needs {len(missing):,} calls, and {self.max_calls - self.calls:,} of max_calls="
                f"{self.max_calls:,} are left. Nothing was sent. Raise max_calls if you mean to pay for them."
            )
        self._has_succeeded |= bool(cache.entries)
        errors = self._request_all(missing, sampling, plain, cache)
        for error in errors:
            if not isinstance(error, _NoTextError) or (isinstance(error, _RejectedError) and not self._has_succeeded):
                raise error
        texts = [cache.entries.get(key, "") for key in keys]
        if errors:
            message = (
                f"{sum(key not in cache.entries for key in missing)} of {len(missing)} replies had no text. {errors[0]}"
            )
            raise IncompleteError(message, [get_first_line(text) if sampling.one_line else text for text in texts])
        return texts

    def _request_all(
        self, prompts: dict[str, str], sampling: SamplingParams, plain: bool, cache: ResultCache
    ) -> list[PromptlabError]:
        """Add each reply to `cache` under its prompt's key, and return the errors.

        After a fatal error no request starts, but those in flight are paid for, so their replies are still saved.
        """
        stop_event = threading.Event()
        rejection_counter = itertools.count(1)

        def request_one(key: str) -> tuple[str, str | PromptlabError | None]:
            if stop_event.is_set():
                return key, None
            with self._lock:
                self.calls += 1
            try:
                return key, self._request_text(prompts[key], sampling, plain, stop_event)
            except PromptlabError as error:
                is_setup_error = isinstance(error, _RejectedError) and not self._has_succeeded
                if not isinstance(error, _NoTextError) or (
                    is_setup_error and next(rejection_counter) >= MAX_INITIAL_REJECTIONS
                ):
                    stop_event.set()
                return key, error

        errors = []
        # Unlike ThreadPoolExecutor, ThreadPool never joins its threads, so a hung request cannot delay Ctrl-C.
        with ThreadPool(self.concurrency) as pool, create_progress_bar(len(prompts), "generating") as progress_bar:
            try:
                for key, result in pool.imap_unordered(request_one, prompts):
                    if isinstance(result, PromptlabError):
                        errors.append(result)
                    elif result is not None:
                        cache.add(key, result)
                    progress_bar.update()
            finally:
                stop_event.set()
        return errors

    def _request_text(
        self, prompt: str, sampling: SamplingParams, plain: bool, stop_event: threading.Event
    ) -> str | None:
        """Return one prompt's text, with retries, or None if `stop_event` is set while waiting for one."""
        messages = [{"role": "system", "content": CONTINUE_INSTRUCTION}] if plain else []
        messages.append({"role": "user", "content": prompt})
        for attempt in itertools.count():
            try:
                content, finish_reason = self._send_request(messages, sampling)
                break
            except (openai.OpenAIError, _MalformedResponseError) as error:
                delay = _get_retry_delay(error, attempt)
                if delay is None or attempt >= self.retries:
                    is_rejected = getattr(error, "status_code", None) in REJECTION_STATUSES
                    is_rejected |= isinstance(error, _MalformedResponseError)  # some filters return no choice
                    error_class = _RejectedError if is_rejected else PromptlabError
                    raise error_class(self._describe_error(error)) from None  # the cause may quote the key
            if stop_event.wait(delay):
                return None
        self._has_succeeded |= content is not None
        text = strip_reasoning(content or "").strip()
        if content is None or finish_reason in CONTENT_FILTER_CODES or (not text and finish_reason != "stop"):
            message = f"The finish reason was {finish_reason!r} for {'…' + prompt[-80:]!r}."
            if finish_reason == "length":
                message += " Raise max_new_tokens: a reasoning model spends them on thinking."
            raise _NoTextError(self._redact_key(message))
        if plain and get_first_line(text) == prompt.strip().rpartition("\n")[2]:  # a chat model may echo the last line
            text = text.partition("\n")[2]
        return self._redact_key(text)

    def _send_request(self, messages: list[dict[str, str]], sampling: SamplingParams) -> tuple[str | None, str | None]:
        """Return the content and the finish reason of one chat completion."""
        limit_parameter = self._limit_parameter
        try:
            response = self._client.chat.completions.with_raw_response.create(
                model=self.model,
                messages=messages,
                temperature=float(sampling.temperature),
                extra_body=self.extra_body,
                **{limit_parameter: int(sampling.max_new_tokens)},
            )
        except openai.APIStatusError as error:
            if error.code in CONTENT_FILTER_CODES:
                return None, error.code
            # The old name goes first: a server that lacks it says so, while one that lacks the new name may ignore it.
            message = str(error).lower()
            if limit_parameter == "max_tokens" and limit_parameter in message and UNKNOWN_PARAMETER.search(message):
                self._limit_parameter = "max_completion_tokens"
                return self._send_request(messages, sampling)
            raise
        try:
            choice = json.loads(response.content)["choices"][0]
            content = (choice.get("message") or {}).get("content")
            if isinstance(content, list):  # typed parts, of which reasoning is one
                content = "".join(part["text"] for part in content if part["type"] == "text")
            return content if isinstance(content, str) else None, choice.get("finish_reason")
        except (ValueError, LookupError, TypeError, AttributeError):
            raise _MalformedResponseError from None

    def _describe_error(self, error: Exception) -> str:
        if isinstance(error, _MalformedResponseError):
            return f"{self.server} did not answer with a chat completion. Does base_url end in /v1?"
        if isinstance(error, openai.AuthenticationError):
            return f"{self.server} refused the key (401). Put it in an environment variable, and give key_variable=."
        if isinstance(error, openai.APIConnectionError):
            return f"No answer from {self.server}: {error} Check base_url and that it is running, or raise timeout."
        if getattr(error, "param", None) == "temperature":
            return f"{self.server} refused the temperature. Some models take only extra_body={{'temperature': 1}}."
        return f"{self.server} failed, and the finished texts are saved: {self._redact_key(str(error))[:500]}"

    def _redact_key(self, text: str) -> str:
        key = self._client.api_key
        return text.replace(key, "[key]") if len(key) >= 8 else text  # a shorter one is a placeholder, such as "none"


def _create_client(base_url: str | None, key_variable: str | None, timeout: float) -> openai.OpenAI:
    """Create a client that sends the OPENAI_* credentials of the environment to the default server only."""
    default_url = os.environ.get("OPENAI_BASE_URL") or "https://api.openai.com/v1"
    url, _, query = (base_url or default_url).partition("?")
    if urlsplit(url).scheme not in ("http", "https") or not urlsplit(url).hostname:
        raise PromptlabError("base_url must start with http:// or https://, as in http://127.0.0.1:8080/v1.")
    if key_variable and not os.environ.get(key_variable):  # its value is not quoted: it might be the key itself
        raise PromptlabError("key_variable must be the name of an environment variable that holds the key.")
    is_default_server = url.rstrip("/") == default_url.partition("?")[0].rstrip("/")
    key = os.environ.get(key_variable or ("OPENAI_API_KEY" if is_default_server else ""), "").strip() or "none"
    headers: dict[str, Any] = {}
    if not is_default_server:
        custom_headers = os.environ.get("OPENAI_CUSTOM_HEADERS", "").splitlines()
        names = ["OpenAI-Organization", "OpenAI-Project", *(line.partition(":")[0].strip() for line in custom_headers)]
        headers = {name: openai.Omit() for name in names if name and name.lower() != "authorization"}
        headers["Authorization"] = f"Bearer {key}"
    return openai.OpenAI(
        api_key=key,
        base_url=url,
        default_query=dict(parse_qsl(query)),
        default_headers=headers,
        timeout=timeout,
        max_retries=0,  # the client's retries cannot be interrupted, and do not cover a malformed response
    )


def _get_retry_delay(error: Any, attempt: int) -> float | None:
    """Return the seconds to wait before the next attempt, or None if the error is not transient."""
    delay = RETRY_SECONDS
    if isinstance(error, openai.APIStatusError):
        if error.code == "insufficient_quota" or (error.status_code < 500 and error.status_code not in (408, 409, 429)):
            return None
        with contextlib.suppress(KeyError, ValueError):
            return min(MAX_RETRY_SECONDS, float(error.response.headers["Retry-After"]))
        if error.status_code == 429:
            delay = RATE_LIMIT_RETRY_SECONDS
    jitter = random.Random().uniform(1, 1.25)  # a private generator leaves the caller's random state alone
    return min(MAX_RETRY_SECONDS, delay * 2**attempt * jitter)
