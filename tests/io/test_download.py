import email.utils
import hashlib
import http.server
import threading
import time
from types import SimpleNamespace

import pytest

from noisy_sed.errors import InputError
from noisy_sed.io import download

CONTENT = bytes(range(256)) * 2000


@pytest.fixture
def user_agents():
    return []


@pytest.fixture
def delays_s(monkeypatch):
    """Records the downloader's waits instead of making them."""
    monkeypatch.setattr(download, "time", SimpleNamespace(sleep=(delays := []).append))
    return delays


@pytest.fixture
def download_with_faults(tmp_path, monkeypatch, user_agents):
    """Downloads from a loopback server, which injects one of the given faults per request. Returns the offsets."""
    faults, offsets = [], []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            fault = faults.pop(0) if faults else None
            offsets.append(offset := 0 if fault == "range ignored" else int(self.headers["Range"][6:-1]))
            user_agents.append(self.headers["User-Agent"])
            if isinstance(fault, tuple):
                self.send_response(fault[0])
                self.send_header("Retry-After", fault[1])
                self.send_header("Location", "/moved.zip")
                return self.end_headers()
            if isinstance(fault, int):
                return self.send_error(fault)
            body = {"corrupt": CONTENT[::-1], "oversized": CONTENT * 9}.get(fault, CONTENT)[offset:]
            self.send_response(206 if offset else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if fault == "timeout":
                return time.sleep(0.5)
            self.wfile.write(body[: 2**17] if fault == "truncated" else body)

    for name, value in {"READ_TIMEOUT_S": 0.2, "_INITIAL_BACKOFF_S": 0}.items():
        monkeypatch.setattr(download, name, value)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()

        def run_download(*injected_faults):
            faults[:] = injected_faults
            url = f"http://127.0.0.1:{server.server_port}/a.zip"
            path = download.download_file(url, tmp_path / "a.zip", hashlib.md5(CONTENT).hexdigest(), len(CONTENT))
            assert path.read_bytes() == CONTENT
            return offsets

        yield run_download
        server.shutdown()


def test_download_resumes_after_truncation_timeout_and_server_error(download_with_faults):
    assert download_with_faults("truncated", "timeout", 503, "truncated") == [0, 2**17, 2**17, 2**17, 2**18]


def test_download_restarts_if_server_ignores_range(download_with_faults):
    assert download_with_faults("truncated", "range ignored") == [0, 0]


@pytest.mark.parametrize(
    ("faults", "message"),
    [(["corrupt"], "MD5"), (["oversized"], "MD5"), ([404], "404"), (["truncated", *[503] * 5], "503")],
)
def test_failed_download_raises_input_error_and_creates_no_file(download_with_faults, tmp_path, faults, message):
    with pytest.raises(InputError, match=rf"a\.zip.*{message}"):
        download_with_faults(*faults)
    assert not (tmp_path / "a.zip").exists()
    download_with_faults()


def test_user_agent_names_package_in_retries_redirects_and_resumes(download_with_faults, user_agents):
    assert download_with_faults(429, (302, "0"), "truncated", (307, "0")) == [0, 0, 0, 2**17, 2**17]
    assert [agent.partition("/")[0] for agent in user_agents] == ["noisy_sed"] * 5


@pytest.mark.parametrize("status", [429, 503, 302])
@pytest.mark.parametrize(
    ("retry_after", "expected_delay_s"),
    [("120", 120), ("Thu, 01 Jan 2026 00:05:00 GMT", 300), ("Wed, 31 Dec 2025 00:00:00 GMT", 0), ("soon", 0)],
)
def test_retry_after_sets_delay(download_with_faults, delays_s, monkeypatch, status, retry_after, expected_delay_s):
    monkeypatch.setattr(time, "time", email.utils.parsedate_to_datetime("Thu, 01 Jan 2026 00:00:00 GMT").timestamp)
    download_with_faults((status, retry_after))
    assert delays_s == [expected_delay_s]


@pytest.mark.parametrize("retry_after", ["86400", "Fri, 01 Jan 2100 00:00:00 GMT"])
def test_excessive_retry_after_raises_input_error_and_keeps_progress(download_with_faults, delays_s, retry_after):
    with pytest.raises(InputError, match=rf"a\.zip.*Retry-After: {retry_after}.*900 s"):
        download_with_faults("truncated", (429, retry_after))
    assert delays_s == [0]
    assert download_with_faults()[-1] == 2**17
