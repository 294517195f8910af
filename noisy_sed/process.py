"""Process-wide settings. Only the command applies them: importing the package has no side effects."""

import contextlib
import io
import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import platformdirs

# glibc maps new pages for the temporary buffers of each call. Huge pages make a CPU step up to 20% faster.
HUGE_PAGES_ENVIRONMENT = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
CPU_COUNT = os.process_cpu_count() or 1


def get_cache_directory() -> Path:
    """Returns the user's cache directory for this package, without creating it."""
    return platformdirs.user_cache_path("noisy_sed")


def configure_environment() -> None:
    """Configures OpenBLAS, standard output and the compilation cache. Call it before importing NumPy and JAX."""
    # NumPy and SciPy each bundle OpenBLAS, whose idle threads would busy-wait for 2**28 cycles while the other runs.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the locale cannot encode must not raise
    # Compiled programs are executed when loaded, so their cache must not be writable by other users.
    compilation_cache = get_cache_directory() / "compiled"
    with contextlib.suppress(OSError):  # without a writable home directory, every run compiles
        compilation_cache.mkdir(mode=0o700, parents=True, exist_ok=True)
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(compilation_cache))
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.05")


def restart_with_environment() -> None:
    """Re-executes the command on Linux with the variables that glibc and Python read only at start-up.

    Does nothing if they are already set, or if another program has called `main`.
    """
    arguments = sys.orig_argv[1:3]
    is_command = arguments == ["-m", "noisy_sed.main"] or (arguments and Path(arguments[0]).name == "noisy-sed")
    # Tables are UTF-8, so file names must be decoded as UTF-8 in every locale.
    environment = (
        HUGE_PAGES_ENVIRONMENT
        | dict(os.environ)
        | ({} if sys.getfilesystemencoding() == "utf-8" else {"PYTHONUTF8": "1"})
    )
    if sys.platform == "linux" and is_command and environment != os.environ:
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)


class _CommandFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return "Warning: " * (record.levelno >= logging.WARNING) + record.getMessage()


@contextlib.contextmanager
def log_to_stderr() -> Iterator[None]:
    """Prints the package's progress messages and warnings to standard error, within the block."""
    logger, handler = logging.getLogger("noisy_sed"), logging.StreamHandler()
    handler.setFormatter(_CommandFormatter())
    level, propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False  # absl adds a root handler, which would print each message again
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate
