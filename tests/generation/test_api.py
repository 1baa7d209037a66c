"""The API generator against a mock server on the loopback address."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import pytest

import promptlab as pl
from promptlab.core import paths
from promptlab.generation import api
from promptlab.generation.base import IncompleteError, retain_results

KEY = "sk-made-up-for-this-test"
FILTERED = (400, {"error": {"code": "content_filter", "param": "prompt", "message": "The response was filtered."}})


class ReceivedRequest(NamedTuple):
    path: str
    headers: dict
    body: dict


def build_completion(text, finish_reason="stop"):
    message = {"role": "assistant", "content": text}
    return 200, {"choices": [{"index": 0, "finish_reason": finish_reason, "message": message}]}


def get_prompt(body):
    return body["messages"][-1]["content"]


def echo_prompt(body):
    return build_completion(get_prompt(body).upper())


def list_cached_files():
    return [path for path in paths.USER_CACHE.rglob("*") if path.is_file()]


@pytest.fixture
def server(monkeypatch):
    """`server.respond(body)` returns (status, JSON or bytes, *headers), and `server.requests` logs each request."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            mock.requests.append(ReceivedRequest(self.path, self.headers, body))
            status, content, *headers = mock.respond(body)
            self.send_response(status)
            for name, value in [("Content-Type", "application/json"), *headers]:
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content if isinstance(content, bytes) else json.dumps(content).encode())

        def log_message(self, *_):
            pass

    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    monkeypatch.setattr(api, "RETRY_SECONDS", 0.001)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as mock:
        mock.requests = []
        mock.respond = echo_prompt
        mock.url = f"http://127.0.0.1:{mock.server_port}/v1"
        mock.handle_error = lambda *_: None  # a client that timed out has closed its connection
        mock.create_generator = lambda **options: pl.APIGenerator("model", mock.url, **options)
        threading.Thread(target=mock.serve_forever, args=[0.01], daemon=True).start()
        yield mock
        mock.shutdown()


def test_requests_are_concurrent_and_the_texts_are_in_order(server):
    barrier = threading.Barrier(4, timeout=20)

    def respond(body):
        barrier.wait()
        time.sleep(0.02 * "dcba".index(get_prompt(body)))
        return echo_prompt(body)

    server.respond = respond
    assert server.create_generator(concurrency=4, retries=0)(list("abcd")) == list("ABCD")


def test_a_filter_that_returns_no_choice_costs_one_prompt(server):
    server.respond = lambda body: (200, {"choices": []}) if get_prompt(body) == "b" else echo_prompt(body)
    with pytest.raises(IncompleteError) as caught:
        server.create_generator()(list("abc"))
    assert caught.value.texts == ["A", "", "C"]


def test_a_server_that_rejects_every_request_is_not_sent_all_of_them(server):
    server.respond = lambda body: (400, {"error": {"message": "No such model"}})
    with pytest.raises(pl.PromptlabError, match="No such model") as caught:
        server.create_generator(concurrency=2)([f"Prompt {index}" for index in range(100)])
    assert not isinstance(caught.value, IncompleteError)
    assert len(server.requests) <= api.MAX_INITIAL_REJECTIONS + 2


def test_a_repeated_prompt_is_sent_once_if_greedy_and_each_time_if_sampled(server):
    server.create_generator()(["a"] * 3)
    assert len(server.requests) == 1
    server.create_generator(temperature=1)(["a"] * 3)
    assert len(server.requests) == 4


@pytest.mark.parametrize(
    ("response", "message"),
    [
        (build_completion(None, "length"), "'length'.*max_new_tokens"),
        (build_completion("<think>\nThe capital", "length"), "'length'.*max_new_tokens"),
        (build_completion("The first half", "content_filter"), "content_filter"),
        ((200, {"choices": [{"finish_reason": "content_filter"}]}), "content_filter"),
        (FILTERED, "content_filter"),
        ((400, {"error": {"code": "data_inspection_failed", "message": "Content Exists Risk"}}), "Exists Risk"),
        ((403, {"error": {"message": "Flagged by moderation"}}), "moderation"),
    ],
)
def test_a_reply_without_text_costs_one_prompt_and_only_it_is_sent_again(server, capsys, response, message):
    server.respond = lambda body: response if get_prompt(body) == "b" else echo_prompt(body)
    with pytest.raises(IncompleteError, match=f"1 of 3 replies.*{message}") as caught:
        server.create_generator(concurrency=1)(list("abc"))
    assert caught.value.texts == ["A", "", "C"]
    server.respond = echo_prompt
    assert server.create_generator()(list("abc")) == list("ABC")
    assert len(server.requests) == 4
    assert capsys.readouterr().err == "Resuming: 2 of 3 generated texts were saved earlier.\n"
    assert not list_cached_files()


def test_a_caller_that_accepts_a_withheld_reply_leaves_no_text_on_disk(server):
    server.respond = lambda body: FILTERED if get_prompt(body) == "b" else echo_prompt(body)
    generator = server.create_generator()
    with retain_results(generator):
        with pytest.raises(IncompleteError):
            generator(list("abc"))
        assert list_cached_files()
    assert not list_cached_files()


@pytest.mark.parametrize(
    "content",
    [
        "<think>\nFrance.\nSo Paris.\n</think>\n\nParis",
        "France.\nSo Paris.\n</think>\n\nParis",
        [{"type": "thinking", "thinking": "France."}, {"type": "text", "text": "Paris"}],
    ],
)
@pytest.mark.parametrize("one_line", [False, True])
def test_a_reasoning_block_is_removed(server, content, one_line):
    server.respond = lambda _: build_completion(content)
    assert server.create_generator()(["Capital?"], one_line=one_line) == ["Paris"]


@pytest.mark.parametrize(
    "response",
    [
        (200, b'{"choices": [{"message": {"con'),
        (200, b'{"choices"', ("Content-Length", "999")),
        (200, b""),
        (200, b"<html>\xff</html>"),
        (200, {"choices": [None]}),
        (200, {"choices": []}),
        (200, {"error": {"message": "The provider failed."}}),
        (200, None),
    ],
)
def test_a_malformed_response_is_retried_and_then_explained(server, response):
    responses = iter([response, response, build_completion("fine")])
    server.respond = lambda _: next(responses)
    assert server.create_generator()(["a"]) == ["fine"]
    server.respond = lambda _: response
    with pytest.raises(pl.PromptlabError, match="base_url"):
        server.create_generator(retries=1)(["a"])
    assert len(server.requests) == 3 + 2


@pytest.mark.parametrize(
    ("rejected", "obeyed"),
    [("max_tokens", "max_completion_tokens"), ("max_completion_tokens", "max_tokens"), (None, "max_tokens")],
)
def test_the_length_limit_applies_under_either_parameter_name(server, rejected, obeyed):
    refusal = (400, {"error": {"message": f"Unsupported parameter: '{rejected}'"}})
    server.respond = lambda body: refusal if rejected in body else build_completion("x" * body.get(obeyed, 99))
    assert server.create_generator(max_new_tokens=3)(list("abc")) == ["xxx"] * 3


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "max_tokens is too large"), ({"extra_body": {"max_tokens": 5}}, "Unsupported parameter: max_tokens")],
)
def test_an_error_that_the_other_parameter_name_cannot_fix_is_reported(server, options, message):
    server.respond = lambda body: (400, {"error": {"message": message}}) if "max_tokens" in body else echo_prompt(body)
    with pytest.raises(pl.PromptlabError, match=message):
        server.create_generator(**options)(["a"])
    assert len(server.requests) <= 2


def test_retry_after_is_obeyed(server):
    responses = iter([(503, {}, ("Retry-After", "1")), (429, {}, ("Retry-After", "0")), build_completion("fine")])
    server.respond = lambda _: next(responses)
    start_time = time.monotonic()
    assert server.create_generator()(["a"]) == ["fine"]
    assert time.monotonic() - start_time >= 1


def test_a_429_without_retry_after_is_retried_for_over_a_minute(server, monkeypatch):
    delays = []
    get_retry_delay = api._get_retry_delay

    def skip_delay(error, attempt):
        delays.append(get_retry_delay(error, attempt))
        return 0

    monkeypatch.setattr(api, "_get_retry_delay", skip_delay)
    server.respond = lambda body: (429, {}) if sum(delays) < 60 else echo_prompt(body)
    assert server.create_generator()(["a"]) == ["A"]
    assert sum(delays) < 90


@pytest.mark.parametrize(
    ("status", "code", "request_count", "message"),
    [(503, None, 2, "failed"), (401, None, 1, "refused the key"), (429, "insufficient_quota", 1, "429")],
)
def test_retries_are_bounded_and_no_error_quotes_the_key(server, monkeypatch, status, code, request_count, message):
    monkeypatch.setenv("MY_KEY", KEY)
    server.respond = lambda _: (status, {"error": {"message": f"Bad key {KEY}", "code": code}})
    with pytest.raises(pl.PromptlabError, match=message) as caught:
        server.create_generator(key_variable="MY_KEY", retries=1)(["a"])
    assert len(server.requests) == request_count
    assert server.requests[0].headers["Authorization"] == f"Bearer {KEY}"
    assert KEY not in str(caught.getrepr(style="native"))


def test_a_fatal_error_cancels_queued_requests_and_saves_those_in_flight(server):
    barrier = threading.Barrier(2, timeout=20)

    def respond(body):
        barrier.wait()
        if get_prompt(body) == "a":
            return 401, {}
        time.sleep(0.5)
        return echo_prompt(body)

    server.respond = respond
    with pytest.raises(pl.PromptlabError, match="401"):
        server.create_generator(concurrency=2)(list("abcdef"))
    assert len(server.requests) == 2
    server.respond = echo_prompt
    assert server.create_generator()(list("abcdef")) == list("ABCDEF")
    assert len(server.requests) == 2 + 5


def test_an_unresponsive_server_times_out(server):
    server.respond = lambda body: time.sleep(0.6) or echo_prompt(body)
    with pytest.raises(pl.PromptlabError, match="timed out"):
        server.create_generator(timeout=0.1, retries=0)(["a"])


@pytest.mark.skipif(os.name != "posix", reason="needs SIGINT")
@pytest.mark.slow
def test_ctrl_c_ends_the_process_while_the_server_hangs(server, tmp_path):
    request_received = threading.Event()
    test_finished = threading.Event()

    def hang(body):
        request_received.set()
        test_finished.wait()
        return echo_prompt(body)

    server.respond = hang
    code = f"""
import signal, promptlab
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
promptlab.APIGenerator("model", {server.url!r}, concurrency=2, timeout=600)(list("abcd"))
"""
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", code], env=environment, stderr=subprocess.PIPE) as process:
        try:
            assert request_received.wait(240)
            process.send_signal(signal.SIGINT)
            assert b"KeyboardInterrupt" in process.communicate(timeout=60)[1]
        finally:
            process.kill()
            test_finished.set()
    assert len(server.requests) <= 2


@pytest.mark.parametrize("suffix", ["?api-version=2024-10-21", "/?api-version=2024-10-21"])
def test_a_query_string_in_base_url_is_sent_as_the_query(server, suffix):
    assert pl.APIGenerator("model", server.url + suffix)(["a"]) == ["A"]
    assert server.requests[0].path == "/v1/chat/completions?api-version=2024-10-21"


def test_openais_credentials_go_to_their_own_server_only_and_are_never_saved(server, monkeypatch, tmp_path):
    for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, KEY)
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"X-Secret: {KEY}")
    server.create_generator()(["a"])
    assert KEY not in str(server.requests[0].headers)
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    server.respond = lambda _: build_completion(f"Your key is {KEY}")
    assert server.create_generator(cache=tmp_path)(["a"]) == ["Your key is [key]"]
    assert server.requests[1].headers["Authorization"] == f"Bearer {KEY}"
    assert [KEY in file.read_text(encoding="utf-8") for file in tmp_path.rglob("*.jsonl")] == [False]


def test_the_cache_distinguishes_everything_that_decides_a_reply(server, tmp_path):
    for _ in range(2):
        for options in ({}, {"max_new_tokens": 5}, {"temperature": 1}, {"temperature": 1, "seed": 1}):
            server.create_generator(cache=tmp_path, **options)(["a"])
        server.create_generator(cache=tmp_path, extra_body={"top_p": 0.5})(["a"])
        server.create_generator(cache=tmp_path)(["a"], plain=True)
        pl.APIGenerator("other", server.url, cache=tmp_path)(["a"])
        pl.APIGenerator("model", server.url + "?api-version=1", cache=tmp_path)(["a"])
        assert len(server.requests) == 8


def test_a_call_that_would_exceed_max_calls_sends_nothing(server):
    generator = server.create_generator(max_calls=3)
    generator(list("ab"))
    with pytest.raises(pl.PromptlabError, match="needs 2 calls, and 1 of max_calls=3"):
        generator(list("cd"))
    assert len(server.requests) == 2


def test_a_continuation_that_repeats_the_prompts_last_line_keeps_its_text(server):
    server.respond = lambda _: build_completion("A bad review:\nDull.\nMore.")
    assert server.create_generator()(["Reviews.\n\nA bad review:"], plain=True, one_line=True) == ["Dull."]


def test_a_refused_temperature_names_its_remedy(server):
    refusal = (400, {"error": {"message": "Unsupported value.", "param": "temperature"}})
    server.respond = lambda body: echo_prompt(body) if body["temperature"] == 1 else refusal
    with pytest.raises(pl.PromptlabError, match="extra_body"):
        server.create_generator()(["a"])
    assert server.create_generator(extra_body={"temperature": 1})(["a"]) == ["A"]


@pytest.mark.parametrize("response", [build_completion(None, "content_filter"), FILTERED])
def test_udg_counts_a_filtered_reply_as_empty_and_leaves_no_text_on_disk(server, response):
    requests = server.requests
    server.respond = lambda _: response if len(requests) == 3 else build_completion(f"Text {len(requests)}")
    generator = server.create_generator(concurrency=1, max_new_tokens=200)
    udg = pl.UDG(generator, task="Reviews.", labels={0: "Bad:", 1: "Good:"}, n_per_class=6, k=0)
    with pytest.warns(UserWarning, match="content_filter"):
        assert udg.generate()["status"].value_counts().to_dict() == {"kept": 11, "empty": 1}
    assert {request.body["max_tokens"] for request in requests} == {200}
    assert not list_cached_files()
