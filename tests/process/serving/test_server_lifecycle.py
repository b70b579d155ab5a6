"""Starting, switching and stopping a real server."""

import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psutil
from support.commands import start_command, wait_for_process
from support.server import publish_version, run_server
from support.serving import compute_expected_scores, make_dense_row, make_feature_model
from support.synthetic import write_model

from fmchurn.data.labels import Labels

MODEL, RETRAINED = make_feature_model(), make_feature_model(1)
ROW = make_dense_row(MODEL)


def test_version_switch_under_load_fails_no_request():
    write_model(MODEL)
    with run_server("FM_churn.pb") as server, ThreadPoolExecutor() as pool:
        deadline, statuses = time.monotonic() + 60, []

        def send_until_switch(row_count):
            body, replies = {"instances": [ROW] * row_count}, []
            while not statuses and time.monotonic() < deadline:
                replies.append(server.call(body))
            return [*replies, server.call(body)]

        clients = [pool.submit(send_until_switch, row_count) for row_count in (1, 1, 500)]
        time.sleep(0.1)
        publish_version(write_model(RETRAINED, "retrained"), 2)
        statuses.append(server.wait_for(2))
        for replies in (client.result() for client in clients):
            assert {status for status, _ in replies} == {200}
            assert replies[0][1]["predictions"][:1] == compute_expected_scores(MODEL, [ROW])
            assert replies[-1][1]["predictions"][:1] == compute_expected_scores(RETRAINED, [ROW])


def test_log_and_status_show_parameters_as_flags():
    write_model(replace(MODEL, warnings=("try `learning_rate=0.01`",)))
    write_model(replace(MODEL, labels=Labels(["0"], ["1"])), "FM_churn.pb/2")
    with run_server("FM_churn.pb") as server:
        assert server.wait_for(2)["status"]["error_message"].endswith("--accept_version=2")
    assert "--accept_version=2" in server.result.err
    assert "warning: try --learning_rate=0.01" in server.result.err


def test_sigterm_completes_in_flight_request_and_stops_workers():
    with run_server(write_model(MODEL)) as server:
        children = psutil.Process(server.process.pid).children()
        body = json.dumps({"instances": [ROW] * 500}).encode()

        def iter_chunks():
            yield body[:100]
            time.sleep(0.3)
            server.process.terminate()
            time.sleep(0.5)
            yield body[100:]

        expected = compute_expected_scores(MODEL, [ROW] * 500)
        assert server.call(iter_chunks()) == (200, {"predictions": expected})
        assert server.process.wait(30) == 0
    assert "Traceback" not in server.result.err and "Warning" not in server.result.err
    alive = psutil.wait_procs(children, timeout=5)[1]
    assert not [child for child in alive if child.status() != psutil.STATUS_ZOMBIE]


def test_one_killed_worker_blocks_neither_requests_nor_sigterm():
    with run_server(write_model(MODEL)) as server:
        server.get_workers()[0].kill()
        time.sleep(0.2)
        statuses = [server.call({"instances": [ROW] * 500})[0] for _ in range(6)]
        assert statuses.count(200) >= 5 and set(statuses) <= {200, 503}
        server.process.terminate()
        assert server.process.wait(10) == 0


def get_start_error(*flags):
    result = wait_for_process(start_command("serve", *flags))
    assert result.status == 1 and result.err.count("\n") == 1
    return result.err


def test_missing_model_is_one_error_line():
    assert "no fmchurn model" in get_start_error("--port=0")


def test_used_port_is_one_error_line():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert "in use" in get_start_error(f"--port={listener.getsockname()[1]}")


def test_missing_accepted_version_is_one_error_line():
    write_model(MODEL)
    error = get_start_error("--port=0", "--accept_version=3")
    assert "--accept_version: FM_churn.pb has no version 3" in error
