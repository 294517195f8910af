"""Coordination between hosts, and shutdown on a signal. Hosts exchange short messages, and no arrays."""

import contextlib
import dataclasses
import functools
import itertools
import json
import os
import queue
import signal
import threading
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
from jax._src import distributed  # JAX has no public name for its key-value store; Orbax uses this one too

from noisy_sed.errors import InputError, Interrupted, NoisySedError

_WAIT_TIMEOUT_MS = 30 * 24 * 3600 * 1000  # effectively none: the coordinator itself detects a dead host
_JOIN_TIMEOUT_VARIABLE = "NOISY_SED_JOIN_TIMEOUT_S"
_DEFAULT_JOIN_TIMEOUT_S = 3600  # hosts may copy data first, so their starts can differ by more than JAX's 300 s
_POLL_INTERVAL_S = 0.5
_RUN_COUNTER = itertools.count()


def join_hosts(coordinator: str | None, host_count: int | None, host_index: int | None) -> None:
    """Joins `host_count` hosts at the address `coordinator` or, if it is None, those that the cluster names."""
    timeout_text = os.environ.get(_JOIN_TIMEOUT_VARIABLE, str(_DEFAULT_JOIN_TIMEOUT_S))
    if not (timeout_text.isdecimal() and 0 < int(timeout_text) <= _WAIT_TIMEOUT_MS // 1000):
        raise InputError(f"{_JOIN_TIMEOUT_VARIABLE} must be whole seconds, from 1 to 30 days, got {timeout_text!r}.")
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    options: dict[str, Any] = {}
    if coordinator:
        options = {"cluster_detection_method": "deactivate", "coordinator_bind_address": coordinator}
    # `initialization_timeout` applies to the clients only. JAX has no setting for the coordinator's limit of one hour.
    timeout_s, runtime = int(timeout_text), distributed._jax
    start_service = functools.partial(runtime.get_distributed_runtime_service, cluster_register_timeout=timeout_s)
    try:
        with mock.patch.object(runtime, "get_distributed_runtime_service", start_service):
            jax.distributed.initialize(coordinator, host_count, host_index, initialization_timeout=timeout_s, **options)
    except (ValueError, RuntimeError) as error:
        raise NoisySedError(f"Cannot join the other hosts: {error}") from error


class ShutdownSignal:
    """Turns SIGTERM and Ctrl-C into a request that training checks before each device call."""

    def __init__(self) -> None:
        self.signal_number = 0

    def request_shutdown(self, signal_number: int) -> None:
        """Stores `signal_number`, unless an earlier signal is stored. 0 is no signal."""
        if signal_number and not self.signal_number:
            self.signal_number = signal_number

    def check_interrupt(self) -> None:
        """Raises `Interrupted` if shutdown has been requested."""
        if self.signal_number:
            raise Interrupted(self.signal_number)

    @contextlib.contextmanager
    def handle_signals(self) -> Iterator[None]:
        """Handles both signals in the block. A second Ctrl-C interrupts at once; schedulers repeat SIGTERM."""

        def handle_signal(signal_number: int, _: object) -> None:
            if signal_number == self.signal_number == signal.SIGINT:
                raise KeyboardInterrupt
            self.request_shutdown(signal_number)

        with contextlib.ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for signal_number in (signal.SIGINT, signal.SIGTERM):
                    previous_handler = signal.signal(signal_number, handle_signal) or signal.SIG_DFL
                    stack.callback(signal.signal, signal_number, previous_handler)
            yield


@dataclasses.dataclass
class PhaseResults:
    """The JSON values that hosts exchange at the end of a phase."""

    local: Any = None  # set inside the block
    by_host: list[Any] = dataclasses.field(default_factory=list)  # available after it


class HostCoordinator:
    """This host's view of the others, through JAX's coordinator. With one process it does nothing."""

    def __init__(self) -> None:
        self.host_index, self.host_count = jax.process_index(), jax.process_count()
        self._client: Any = distributed.global_state.client if self.host_count > 1 else None
        self._prefix = f"noisy_sed/{next(_RUN_COUNTER)}"

    @property
    def is_first_host(self) -> bool:
        return self.host_index == 0

    @contextlib.contextmanager
    def synchronise_phase(self, name: str) -> Iterator[PhaseResults]:
        """Waits at the end of the block for every host to end the phase `name`. An error on one is raised on all."""
        results, message = PhaseResults(), {}
        try:
            yield results
            message["result"] = results.local
        except BaseException as error:
            message["error"] = str(error)
            raise
        finally:
            messages = self._exchange_messages(f"{self._prefix}/{name}", message) if self._client else [message]
        for host_index, host_message in enumerate(messages):
            if "error" in host_message:
                raise NoisySedError(f"Host {host_index} stopped: {host_message['error']}")
        results.by_host = [host_message["result"] for host_message in messages]

    def claim_seed(self, name: str) -> bool:
        """Returns True on the first host that claims `name`."""
        return not self._client or self._client.key_value_increment(f"{self._prefix}/claims/{name}", 1) == 1

    @contextlib.contextmanager
    def propagate_signals(self, shutdown: ShutdownSignal) -> Iterator[None]:
        """Copies a request of any host's `shutdown` to all the others, within the block."""
        stop_event, key = threading.Event(), f"{self._prefix}/signals"

        def poll_signals() -> None:
            while self._client and not stop_event.wait(_POLL_INTERVAL_S):
                for _, value in self._client.key_value_dir_get(key):
                    shutdown.request_shutdown(int(value))
                if signal_number := shutdown.signal_number:
                    self._client.key_value_set(f"{key}/{self.host_index}", str(signal_number), allow_overwrite=True)

        thread = threading.Thread(target=poll_signals, daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop_event.set()
            thread.join()

    def _exchange_messages(self, key: str, message: dict[str, Any]) -> list[dict[str, Any]]:
        self._client.key_value_set(f"{key}/{self.host_index}", json.dumps(message))
        return [json.loads(self._wait_for_value(f"{key}/{index}")) for index in range(self.host_count)]

    def _wait_for_value(self, key: str) -> str:
        """Waits in a thread, since Python handles no signal during the blocking call."""
        results: queue.SimpleQueue[str | Exception] = queue.SimpleQueue()

        def fetch_value() -> None:
            try:
                results.put(self._client.blocking_key_value_get(key, _WAIT_TIMEOUT_MS))
            except Exception as error:
                results.put(error)

        threading.Thread(target=fetch_value, daemon=True).start()
        if isinstance(result := results.get(), Exception):
            raise result
        return result
