"""`help()` of everything public explains each parameter, and has a valid example."""

import doctest
import inspect
import pydoc
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

from tests.public_api import CONFIG_CLASSES, FUNCTIONS, MODULES
from voxmill.cli.options import parse_parameters
from voxmill.jobs.options import Options
from voxmill.validation import get_keywords, validate_arguments

PUBLIC = FUNCTIONS | CONFIG_CLASSES
# Set by the command line only.
INTERNAL_KEYWORDS = {"status", "started_at"}


@pytest.mark.parametrize("name", PUBLIC)
def test_help_explains_every_parameter(name):
    keywords = get_keywords(PUBLIC[name]).keys() - INTERNAL_KEYWORDS
    if "\n**options\n" in inspect.getdoc(PUBLIC[name]):
        # That entry refers to another function's.
        keywords -= Options.__annotations__.keys()
    descriptions = parse_parameters(PUBLIC[name])
    assert descriptions.keys() - INTERNAL_KEYWORDS == keywords
    words = pydoc.plain(pydoc.render_doc(PUBLIC[name])).replace(" |", " ").split()
    assert all(description in " ".join(words) for description in descriptions.values())


def create_stub(function):
    """Return a replacement for `function` that only validates its arguments."""

    def validate_call(*args, **kwargs):
        original = inspect.unwrap(function)
        bound = inspect.signature(original).bind(*args, **kwargs)
        assert bound.kwargs.keys() <= get_keywords(original).keys()
        if (
            inspect.signature(original).return_annotation
            != inspect.signature(function).return_annotation
        ):
            # The original returns the command without running it.
            validate_arguments(original)(*args, **kwargs)
        result = MagicMock()
        result.__iter__.return_value = [result]
        return result

    return validate_call


def create_stub_module(module):
    members = vars(module).items()
    return SimpleNamespace(
        **{name: create_stub(item) if inspect.isfunction(item) else item for name, item in members}
    )


@pytest.mark.parametrize("name", PUBLIC)
def test_examples_are_valid(name, client, tmp_path, monkeypatch):
    """Examples run against stubs, unless they need no data or simulate their own."""
    monkeypatch.chdir(tmp_path)
    namespace = vars(MODULES[name.partition(".")[0]]) | MODULES
    test = doctest.DocTestParser().get_doctest(inspect.getdoc(PUBLIC[name]), namespace, name, "", 0)
    assert test.examples
    is_self_contained = name in CONFIG_CLASSES or "simulate(" in test.examples[0].source
    if not is_self_contained or any(doctest.SKIP in example.options for example in test.examples):
        stubs = {key: create_stub_module(module) for key, module in MODULES.items()}
        namespace = vars(stubs[name.partition(".")[0]]) | stubs
        for key, stub in stubs.items():
            monkeypatch.setattr(f"voxmill.{key}", stub)
        for example in test.examples:
            exec(example.source, namespace)
    else:
        with client.as_current():
            assert doctest.DocTestRunner(verbose=False).run(test).failed == 0
