import sys
import time

import pytest

from promptlab.core import progress


@pytest.fixture
def run_job(monkeypatch, tmp_path):
    """run_job(step_count) takes one simulated second a step, and returns what it wrote to a log file."""
    now = [time.time()]
    monkeypatch.setattr("tqdm.std.time", lambda: now[0])
    monkeypatch.setattr(progress.tqdm, "monitor_interval", 0)

    def run_steps(step_count):
        with (tmp_path / "log").open("w", encoding="utf-8") as log, monkeypatch.context() as patch:
            patch.setattr(sys, "stderr", log)
            with progress.create_progress_bar(step_count, "training") as progress_bar:
                for _ in range(step_count):
                    now[0] += 1
                    progress_bar.update()
        return (tmp_path / "log").read_text(encoding="utf-8")

    return run_steps


def test_a_log_file_gets_progress_every_30_seconds(run_job):
    log = run_job(100)
    assert 2 <= log.count("training") <= 4
    assert "/100" in log


def test_a_short_job_writes_nothing_to_a_log_file(run_job):
    assert run_job(20) == ""
