"""The registry of methods. A training step applies them in this order, and then a user's methods."""

import difflib
import inspect

from ml_collections import ConfigDict

from noisy_sed.errors import InputError
from noisy_sed.methods.base import Method
from noisy_sed.registry import Registry
from noisy_sed.settings import Setting

METHODS = Registry[type[Method]](
    "method",
    {
        "augment": "noisy_sed.methods.augmentation:Augmentation",
        "smoothing": "noisy_sed.methods.smoothing:LabelSmoothing",
        "relabel": "noisy_sed.methods.correction:LabelCorrection",
        "mixup": "noisy_sed.methods.mixing:Mixup",
        "discard": "noisy_sed.methods.discarding:Discarding",
        "prune": "noisy_sed.methods.pruning:Pruning",
    },
)
# The config sections that do not belong to a method.
RESERVED_NAMES = frozenset({
    "job", "seeds", "data", "noise", "features", "frontend", "patches", "crops", "model", "train", "checkpoint",
    "predict", "loss",
})  # fmt: skip


def register_method(name: str, method_class: type[Method]) -> None:
    """Adds the `Method` subclass `method_class` to training, with its settings as the keys `config.NAME.KEY`."""
    if not (isinstance(method_class, type) and issubclass(method_class, Method)):
        raise InputError(f"Expected a subclass of Method for the method {name!r}, got {method_class!r}.")
    if name in RESERVED_NAMES or hasattr(ConfigDict, str(name)):
        raise InputError(f"Cannot register the method {name!r}: config.{name} is reserved.")
    class_name = method_class.__name__
    if inspect.isabstract(method_class):
        raise InputError(f"{class_name} must implement is_enabled().")
    if not method_class.settings or not all(isinstance(value, Setting) for value in method_class.settings.values()):
        raise InputError(f"Expected {class_name}.settings to map keys to Setting objects, got {method_class.settings}.")
    _check_hooks(method_class)
    METHODS.register(name, method_class)


def create_methods(config: ConfigDict) -> dict[str, Method]:
    """Returns an instance of every registered method for `config`, enabled or not, by name."""
    return {name: method_class(name, config) for name, method_class in METHODS.items()}


def create_enabled_methods(config: ConfigDict) -> dict[str, Method]:
    """Returns the methods that `config` enables, by name."""
    return {name: method for name, method in create_methods(config).items() if method.is_enabled()}


def _check_hooks(method_class: type[Method]) -> None:
    base_attributes = [name for name in vars(Method) if not name.startswith("_")]
    for name in (name for name in dir(method_class) if not name.startswith("_")):
        qualified_name = f"{method_class.__name__}.{name}"
        if name not in base_attributes:
            if similar_names := difflib.get_close_matches(name, base_attributes, n=1, cutoff=0.9):
                raise InputError(
                    f"{qualified_name} is never used. Did you mean {similar_names[0]}? If not, start its name with '_'."
                )
        elif isinstance(vars(Method)[name], staticmethod) and not isinstance(
            inspect.getattr_static(method_class, name), staticmethod
        ):
            raise InputError(
                f"{qualified_name} must be a staticmethod, since it is not called for one trial's instance. "
                "Use only its arguments."
            )
