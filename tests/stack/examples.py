"""The playground's examples, as test cases."""

import json
from importlib.resources import files

import pytest

_EXAMPLES_BY_DIALECT = json.loads(
    files("dragoman.server.playground").joinpath("examples.json").read_text()
)

EXAMPLES = {
    f"{dialect}/{name}": example
    for dialect, examples in _EXAMPLES_BY_DIALECT.items()
    for name, example in examples.items()
}

parametrize_examples = pytest.mark.parametrize("name", EXAMPLES)
