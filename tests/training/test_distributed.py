"""Training on several devices and hosts, with real processes and a coordinator on the loopback interface."""

import itertools
import os
import signal
import socket
import subprocess
import sys
import time
from unittest import mock

import jax
import pytest
from jax._src.lib import _jax
from numpy.testing import assert_allclose, assert_array_equal

import noisy_sed
from noisy_sed.errors import InputError
from noisy_sed.main import main
from noisy_sed.training import distributed
from tests.training.helpers import LOW_LEARNING_RATE

TIMEOUT_S = 300
SWEEP_CONFIG = """
from noisy_sed.config import train_defaults as get_config

def sweep():
    yield {"name": "mixup", "mixup.alpha": 0.3, "mixup.warmup_epochs": 2, "train.max_epochs": 5}
    yield {"name": "discard", "discard.threshold": "percentile", "discard.start_epoch": 2, "train.max_epochs": 8}
    yield {"name": "prune", "prune.threshold": "percentile", "prune.percentile": 60.0, "prune.start_epoch": 3,
           "train.max_epochs": 7}
"""


def find_free_address():
    with socket.socket() as probe_socket:
        probe_socket.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe_socket.getsockname()[1]}"


@pytest.fixture(autouse=True)
def direct_loopback_connections(monkeypatch):
    """gRPC would send even loopback traffic to a configured proxy."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
def start_hosts():
    """Returns a function that starts one training process per host. Teardown kills them."""
    processes = []

    def start_processes(flags, host_count, devices_per_host):
        cluster_flags = [f"--coordinator={find_free_address()}", f"--processes={host_count}"]
        environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices_per_host), "JAX_PLATFORMS": "cpu"}
        for host_index in range(host_count):
            host_flags = [*cluster_flags, f"--process={host_index}"] if host_count > 1 else []
            command = [sys.executable, "-m", "noisy_sed.main", *flags, *host_flags]
            processes.append(
                subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
            )
        return processes[-host_count:]

    yield start_processes
    for process in processes:
        process.kill()
        process.communicate()


@pytest.fixture
def coordinator_client():
    """A client of JAX's private key-value store, connected to a service in this process."""
    service = _jax.get_distributed_runtime_service(address := find_free_address(), 1)
    client = _jax.get_distributed_runtime_client(address, 0)
    client.connect()
    yield client
    client.shutdown()
    service.shutdown()


def read_metrics_text(run_directory):
    path = run_directory / "metrics.jsonl"
    return path.read_text() if path.exists() else ""


def wait_for_metric_rows(run_directory, row_count, processes):
    deadline = time.monotonic() + TIMEOUT_S
    while len(read_metrics_text(run_directory).splitlines()) < row_count:
        for process in processes:
            assert process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.01)


def wait_for_exit(processes, expected_status):
    """Returns the output of each of `processes`, which must exit with `expected_status`."""
    outputs = [process.communicate(timeout=TIMEOUT_S)[0] for process in processes]
    assert [process.returncode for process in processes] == [expected_status] * len(processes), outputs
    return outputs


@pytest.mark.parametrize(("text", "expected_timeout_s"), [(None, 3600), ("86400", 86400)])
def test_join_timeout_allows_for_slow_hosts(monkeypatch, text, expected_timeout_s):
    monkeypatch.setattr(os, "environ", {"NOISY_SED_JOIN_TIMEOUT_S": text} if text else {})
    monkeypatch.setattr(jax.config, "update", mock.Mock())
    monkeypatch.setattr(distributed.distributed, "global_state", distributed.distributed.State())
    monkeypatch.setattr(distributed.distributed.State, "initialize_preemption_sync_manager", mock.Mock())
    monkeypatch.setattr(distributed.distributed.xla_bridge, "backends_are_initialized", lambda: False)
    monkeypatch.setattr(distributed.distributed, "_jax", runtime := mock.Mock())
    distributed.join_hosts("127.0.0.1:1", 2, 0)
    assert runtime.get_distributed_runtime_client.call_args.kwargs["init_timeout"] == expected_timeout_s
    assert runtime.get_distributed_runtime_service.call_args.kwargs["cluster_register_timeout"] == expected_timeout_s
    os.environ["NOISY_SED_JOIN_TIMEOUT_S"] = "1h"
    with pytest.raises(InputError, match=r"NOISY_SED_JOIN_TIMEOUT_S.*'1h'"):
        distributed.join_hosts("127.0.0.1:1", 2, 0)


def test_private_jax_client_supports_claims_messages_and_signal_propagation(coordinator_client, monkeypatch):
    # An error in the polling thread fails no run: the other host trains to the end, and then exits as interrupted.
    monkeypatch.setattr(distributed.distributed.global_state, "client", coordinator_client)
    monkeypatch.setattr(distributed, "_RUN_COUNTER", itertools.repeat(0))
    monkeypatch.setattr(distributed, "_POLL_INTERVAL_S", 0.01)
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setattr(jax, "process_index", itertools.count().__next__)
    first_host, second_host = distributed.HostCoordinator(), distributed.HostCoordinator()

    assert [host.claim_seed("main/0") for host in (second_host, first_host, second_host)] == [True, False, False]

    coordinator_client.key_value_set("noisy_sed/0/phase/1", '{"result": "second"}')
    with first_host.synchronise_phase("phase") as results:
        results.local = "first"
    assert results.by_host == ["first", "second"]

    first_shutdown, second_shutdown = distributed.ShutdownSignal(), distributed.ShutdownSignal()
    with first_host.propagate_signals(first_shutdown), second_host.propagate_signals(second_shutdown):
        second_shutdown.request_shutdown(signal.SIGTERM)
        deadline = time.monotonic() + 10
        while not first_shutdown.signal_number and time.monotonic() < deadline:
            time.sleep(0.01)
    assert first_shutdown.signal_number == signal.SIGTERM


def test_two_hosts_resume_after_sigkill_and_sigterm_and_equal_single_host(tiny_flags, tmp_path, start_hosts):
    (tmp_path / "sweep.py").write_text(SWEEP_CONFIG)
    flags = [flag for flag in tiny_flags[1:] if "max_epochs" not in flag]
    flags += [f"--config={tmp_path}/sweep.py", "--config.seeds=0,1,2,3,4,5,6", "--config.train.plateau_epochs=1"]
    reference_directory, run_directory = tmp_path / "one_host", tmp_path / "two_hosts"
    wait_for_exit(start_hosts([*flags, f"--workdir={reference_directory}"], host_count=1, devices_per_host=4), 0)
    flags.append(f"--workdir={run_directory}")

    processes = start_hosts(flags, host_count=2, devices_per_host=4)
    wait_for_metric_rows(run_directory, 20, processes)
    for process in processes:
        process.kill()
    wait_for_exit(processes, -signal.SIGKILL)
    metrics_after_sigkill = read_metrics_text(run_directory)

    processes = start_hosts(flags, host_count=2, devices_per_host=4)
    wait_for_metric_rows(run_directory, 50, processes)
    processes[1].terminate()  # host 0 must also save and exit
    assert all("saved" in output for output in wait_for_exit(processes, 128 + signal.SIGTERM))
    metrics_after_sigterm = read_metrics_text(run_directory)

    first_host_output, _ = wait_for_exit(start_hosts(flags, host_count=2, devices_per_host=4), 0)
    assert "Devices: 8 cpu on 2 hosts" in first_host_output
    assert metrics_after_sigterm.startswith(metrics_after_sigkill)
    assert read_metrics_text(run_directory).startswith(metrics_after_sigterm)
    assert len(read_metrics_text(run_directory).splitlines()) == 7 * (5 + 8 + 7)
    expected, actual = noisy_sed.load(reference_directory), noisy_sed.load(run_directory)
    assert actual.history.device.nunique() == 8
    columns = ["trial", "seed", "epoch", "train_loss", "validation_accuracy", "learning_rate", "pruned_clips"]
    assert actual.history[columns].equals(expected.history[columns])
    assert actual.results_json == expected.results_json
    for name in expected.trials:
        assert_array_equal(actual.trial(name).probabilities(), expected.trial(name).probabilities())


def test_run_warns_of_idle_devices_and_resumes_with_different_device_count(tiny_flags, tmp_path, start_hosts):
    flags = [*tiny_flags, "--config.seeds=0,1,2", "--config.train.max_epochs=14"]
    flags.append(f"--config.train.learning_rate={LOW_LEARNING_RATE}")
    reference_directory, run_directory = tmp_path / "reference", tmp_path / "resumed"
    assert main([*flags, f"--workdir={reference_directory}"]) == 0
    flags.append(f"--workdir={run_directory}")
    processes = start_hosts(flags, host_count=1, devices_per_host=4)
    wait_for_metric_rows(run_directory, 3, processes)
    processes[0].kill()
    assert "1 of the 4 devices will idle" in wait_for_exit(processes, -signal.SIGKILL)[0]
    assert main(flags) == 0
    expected, actual = noisy_sed.load(reference_directory), noisy_sed.load(run_directory)
    assert actual.history.query("seed == 2").device.unique().tolist() == [2, 0]
    assert_allclose(*(run.history.query("epoch <= 3").train_loss for run in (actual, expected)), atol=1e-4)
    assert actual.history[["seed", "epoch"]].equals(expected.history[["seed", "epoch"]])
    assert actual.results.accuracy.item() == expected.results.accuracy.item()
