"""The slow tests start a real cluster of two workers on 127.0.0.1."""

import os
from functools import partial

import psutil
import pytest

import promptlab as pl
from promptlab.experiments.cluster import build_worker_environments, connect_cluster
from promptlab.experiments.profiles import PROFILES
from promptlab.experiments.reproduce import Study, StudyRunner, Trial, find_study


def test_workers_share_the_cores_and_get_a_gpu_each():
    assert [env["OMP_NUM_THREADS"] for env in build_worker_environments(3, 8, [])] == ["2"] * 3
    assert [env["CUDA_VISIBLE_DEVICES"] for env in build_worker_environments(2, 1, ["4", "7"])] == ["4", "7"]
    with pytest.raises(pl.PromptlabError, match="a GPU for each"):
        build_worker_environments(2, 8, ["0"])


@pytest.mark.slow
def test_table_equals_the_serial_one_although_a_worker_dies(tiny, tmp_path, patch_smoke_profile):
    profile = patch_smoke_profile("pcp", model=tiny("roberta"), k=4, n_test=40, steps=8)
    study = find_study("pcp-beta")

    def exit_once(measure, marker, settings):
        if settings["options"]["beta"] == 1 and not marker.exists():
            marker.touch()
            os._exit(1)
        return measure(settings)

    serial = StudyRunner("serial", profile, tmp_path / "serial", study)
    failing_study = study._replace(measure=partial(exit_once, study.measure, tmp_path / "died"))
    parallel = StudyRunner("parallel", profile, tmp_path / "parallel", failing_study)
    list(serial.run())
    environment = dict(os.environ)
    with connect_cluster(2) as client:
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        connections = [connection for process in processes for connection in process.net_connections()]
        assert {connection.laddr.ip for connection in connections if connection.status == "LISTEN"} == {"127.0.0.1"}
        assert len(client.scheduler_info()["workers"]) == 2
        with connect_cluster(scheduler=client.scheduler.address) as second_client:
            assert not [result for _, result in parallel.run(second_client) if isinstance(result, Exception)]
    assert (tmp_path / "died").exists()
    assert parallel.write_table().equals(serial.write_table())
    assert dict(os.environ) == environment


@pytest.mark.slow
def test_key_covers_the_inputs_that_the_workers_see(tmp_path):
    def read_score(settings):
        return float(os.environ.get("WORKER_DATA", 0))

    trials = [Trial("method", "task", {"seed": 1})]
    study = Study(lambda _: trials, lambda settings: {"score": read_score(settings)}, read_score)
    runner = StudyRunner("toy", PROFILES["smoke"], tmp_path, study)
    with connect_cluster(2) as client:
        for score in (0.25, 0.75):
            client.run(lambda score=score: os.environ.update(WORKER_DATA=str(score)))
            assert not runner.find_saved_rows(client)
            assert [row["score"] for _, row in runner.run(client)] == [score]
            assert runner.find_saved_rows(client)
    assert not runner.find_saved_rows()
