import http.server
import os
import socket
import subprocess
import sys
import threading
from types import SimpleNamespace

import datasets
import huggingface_hub
import pytest

import promptlab as pl
from promptlab.data import sources


@pytest.fixture
def hub(monkeypatch):
    """A loopback hub that answers with `statuses` and then 200. "slow" is no answer. Delays are recorded, not slept."""
    state = SimpleNamespace(statuses=[], delays=[], is_cached=False, bars_disabled=[])
    finished = threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            status = state.statuses.pop(0) if state.statuses else 200
            if status == "slow":
                finished.wait()
                return
            self.send_response(status)
            if status == 429:
                self.send_header("Retry-After", "7")
            self.end_headers()
            self.wfile.write(b'{"id": "a/b"}')

    def load_dataset(*arguments, split):
        state.bars_disabled.append(datasets.are_progress_bars_disabled())
        if datasets.config.HF_HUB_OFFLINE and not state.is_cached:
            raise ConnectionError("Offline mode is enabled.")
        return datasets.Dataset.from_dict({"x": [*arguments, split]})

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    api = huggingface_hub.HfApi(f"http://127.0.0.1:{server.server_port}", token=False)
    monkeypatch.delenv("PROMPTLAB_DATA", raising=False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub, "dataset_info", api.dataset_info)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    monkeypatch.setattr(sources, "HUB_TIMEOUT_SECONDS", 1)
    monkeypatch.setattr(sources, "time", SimpleNamespace(sleep=state.delays.append))
    yield state
    finished.set()
    server.shutdown()
    server.server_close()


def test_a_local_directory_replaces_the_hub_with_no_fallback(tmp_path, monkeypatch):
    (tmp_path / "a/b/c").mkdir(parents=True)
    (tmp_path / "a/b/c/test.jsonl").write_text('{"text": "007", "label": 1}\n', encoding="utf-8")
    monkeypatch.setenv("PROMPTLAB_DATA", str(tmp_path))
    assert sources.load_public("a/b", "test", "c").to_dict("records") == [{"text": "007", "label": 1}]
    with pytest.raises(pl.PromptlabError, match="PROMPTLAB_DATA.*bundled"):
        sources.load_public("a/b", "train", "c")


def test_a_busy_or_slow_hub_is_retried(hub):
    hub.statuses = [429, 503, "slow"]
    assert sources.load_public("a/b", "test", "c")["x"].tolist() == ["a/b", "c", "test"]
    assert hub.delays == [7, 4, 8]
    assert not datasets.config.HF_HUB_OFFLINE


@pytest.mark.parametrize(("status", "retry_count", "message"), [(503, 4, "503.*busy or slow"), (404, 0, "404")])
def test_retries_are_bounded_and_the_error_names_the_status(hub, status, retry_count, message):
    hub.statuses = [status] * 10
    with pytest.raises(pl.PromptlabError, match=message):
        sources.load_public("a/b", "test")
    assert len(hub.delays) == retry_count


def test_a_cached_copy_is_used_without_a_retry(hub):
    hub.statuses = [503] * 10
    hub.is_cached = True
    assert len(sources.load_public("a/b", "test", "c")) == 3
    assert hub.delays == []


@pytest.mark.parametrize("is_batch", [False, True])
def test_progress_bars_are_off_only_during_a_batch_notebooks_download(hub, monkeypatch, is_batch):
    monkeypatch.setattr(sources, "is_batch_notebook", lambda: is_batch)
    monkeypatch.setattr(sys.modules["datasets.utils.tqdm"], "_hf_datasets_progress_bars_disabled", False)
    sources.load_public("a/b", "test", "c")
    assert hub.bars_disabled == [is_batch]
    assert not datasets.are_progress_bars_disabled()


def test_a_hub_that_never_answers_times_out_and_the_loaders_import_no_torch(tmp_path):
    code = """
import sys, promptlab.controlpe.data, promptlab.data.tasks
from promptlab.data import sources
assert "torch" not in sys.modules
sources.HUB_TIMEOUT_SECONDS = 0.2
sources.RETRY_DELAYS_SECONDS = (0,)
sources.load_public("a/b", "train")
"""
    with socket.create_server(("127.0.0.1", 0)) as silent:
        env = {name: value for name, value in os.environ.items() if name not in ("PROMPTLAB_DATA", "HF_HUB_OFFLINE")}
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}", "HF_HOME": str(tmp_path)}
        process = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True, timeout=120)
    message = process.stderr.splitlines()[-1]
    assert "busy or slow" in message
    assert "PROMPTLAB_DATA" in message
    assert "'bundled'" in message
