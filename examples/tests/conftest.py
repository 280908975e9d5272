"""Runs the examples in their folder, with the fixtures of tools/tests/programs.py."""

import sys
from pathlib import Path

import ndwire as nd
import pytest

EXAMPLES = Path(__file__).parent.parent

# Some tests take an example's data from it.
sys.path.append(str(EXAMPLES))


@pytest.fixture
def cwd():
    return EXAMPLES


@pytest.fixture
def key_file(tmp_path):
    nd.Key.generate().save(tmp_path / "team.key")
    return str(tmp_path / "team.key")
