"""What all Python suites share."""

import os

import pytest

pytest_plugins = ["tools.tests.programs"]

# The model hub's client raises OverflowError for a timeout that epoll cannot express.
MAX_HUB_TIMEOUT_SECONDS = 24 * 86_400
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT") or 0) > MAX_HUB_TIMEOUT_SECONDS:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(MAX_HUB_TIMEOUT_SECONDS)


def pytest_addoption(parser):
    about = "also run the tests that need PyTorch, Ray, a browser, downloads or root"
    parser.addoption("--all", action="store_true", help=about)


def pytest_configure(config):
    config.addinivalue_line("markers", "heavy(needs): runs only with --all")


def pytest_runtest_setup(item):
    heavy = item.get_closest_marker("heavy")
    if heavy and not item.config.getoption("--all"):
        pytest.skip(f"needs {heavy.args[0]}: run tools/test --all")
