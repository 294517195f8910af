import importlib
import inspect
import pkgutil
import tomllib
from pathlib import Path

import noisy_sed

ROOT = Path(__file__).parent.parent


def iterate_functions():
    """Yields the module or class, the name and the function for each definition in the package, except properties."""
    for module_info in pkgutil.walk_packages(noisy_sed.__path__, "noisy_sed."):
        module = importlib.import_module(module_info.name)
        classes = [value for value in vars(module).values() if inspect.isclass(value)]
        for owner in (module, *(value for value in classes if value.__module__ == module.__name__)):
            for name, value in vars(owner).items():
                function = inspect.unwrap(value)  # of staticmethod, classmethod, jit and functools.cache
                if inspect.isfunction(function) and function.__module__ == module.__name__:
                    yield owner, name, function


def test_python_version_matches_in_checkout_wheel_and_worker_script():
    version = (ROOT / ".python-version").read_text().strip()
    assert tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["requires-python"].startswith(f">={version}")
    assert f"--python={version} " in (ROOT / "launch/host/worker.sh").read_text()


def test_all_signatures_can_be_inspected():
    """`inspect.signature` evaluates annotations, so it fails on a name that is imported only under TYPE_CHECKING."""
    signatures = {function: inspect.signature(function) for _, _, function in iterate_functions()}
    assert list(signatures[noisy_sed.load].parameters) == ["path", "model"]


def test_public_functions_and_methods_have_docstrings():
    undocumented_names = [
        f"{function.__module__}.{function.__qualname__}"
        for owner, name, function in iterate_functions()
        # `getdoc` returns the inherited docstring for an override without one.
        if not name.startswith("_") and not inspect.getdoc(getattr(owner, name))
    ]
    assert not undocumented_names, "\n".join(undocumented_names)
