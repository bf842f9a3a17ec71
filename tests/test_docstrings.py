"""The docstrings of the public functions, classes and methods agree with their signatures."""

import doctest
import inspect
import re

import numpy as np
import pytest

import fastsep as fs

# These mean the same wherever they occur, and the manual, scikit-learn or the module's docstring describes them.
COMMON_PARAMETERS = {"image", "path", "workers", "device", "channel_axis", "X", "y", "ax"}


def find_public_callables():
    for name in [*fs.__all__, "ConvolutionalDictionaryLearning"]:
        value = getattr(fs, name)
        if inspect.ismodule(value):
            members = {key: member for key, member in vars(value).items() if not key.startswith("_")}
            yield from (
                member for member in members.values() if getattr(member, "__module__", "").startswith(value.__name__)
            )
        else:
            yield value
        if inspect.isclass(value) and not hasattr(value, "_fields"):
            methods = [getattr(value, key) for key in vars(value) if not key.startswith("_")]
            yield from (method for method in methods if callable(method) and method.__module__.startswith("fastsep"))


CALLABLES = [item for item in find_public_callables() if ":meta private:" not in (inspect.getdoc(item) or "")]
each_callable = pytest.mark.parametrize("item", CALLABLES, ids=lambda item: item.__qualname__)


@each_callable
def test_a_docstring_names_every_parameter(item):
    docstring = inspect.getdoc(item)
    assert docstring
    if inspect.isclass(item) and (issubclass(item, Warning) or inspect.isabstract(item)):
        return
    parameters = set(inspect.signature(item).parameters) - {"self"}
    if "Parameters\n" in docstring:
        section = re.split(r"\n\w+\n-{4,}\n", docstring.split("Parameters\n----------\n")[1])[0]
        assert set(", ".join(re.findall(r"^\*?([\w, ]+) : ", section, re.MULTILINE)).split(", ")) == parameters
    else:
        assert parameters - COMMON_PARAMETERS <= set(re.findall(r"\w+", docstring))


@pytest.mark.parametrize(
    "item", [item for item in CALLABLES if ">>>" in (item.__doc__ or "")], ids=lambda item: item.__qualname__
)
def test_the_examples_of_a_docstring_run(item):
    test = doctest.DocTestParser().get_doctest(item.__doc__, {"np": np, item.__name__: item}, "", "", 0)
    assert doctest.DocTestRunner().run(test).failed == 0
