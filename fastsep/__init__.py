"""Convolutional sparse coding and dictionary learning with fast filters."""

import lazy_loader

from fastsep import _loading

__version__ = "0.5.0"

# The public names are listed in __init__.pyi, and each is imported on first use.
_import_attribute, _, __all__ = lazy_loader.attach_stub(__name__, __file__)
__all__.remove("ConvolutionalDictionaryLearning")  # it needs an extra, which `import *` and `help` must not require


def __getattr__(name: str) -> object:
    with _loading.LoadingGuard():
        return _import_attribute(name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
