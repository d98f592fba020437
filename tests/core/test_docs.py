import doctest
from pathlib import Path

from diffpolicy import core

PAGE = Path(__file__).parents[2] / "docs" / "core.md"


def test_the_examples_run():
    results = doctest.testfile(str(PAGE), module_relative=False, encoding="utf-8")
    assert results.attempted > 0
    assert results.failed == 0


def test_every_public_function_and_class_is_documented():
    page = PAGE.read_text(encoding="utf-8")
    assert [name for name in core.__all__ if f"`{name}`" not in page] == []
