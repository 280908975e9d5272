"""The package as it is installed: its stubs, its command and its manual."""

import json
import re
import subprocess
import sys
from pathlib import Path

import ndwire as nd
import pytest

ROOT = Path(__file__).parents[3]
EXAMPLES = {
    f"{page.name}-{number}": code
    for page in [ROOT / "README.md", ROOT / "docs/python.md"]
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, text=True, capture_output=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_manuals_examples_run(script, name):
    script(EXAMPLES[name]).finish()


def test_the_stubs_match_the_module(tmp_path):
    assert Path(nd.__file__).with_name("py.typed").exists()
    (tmp_path / "mypy.ini").write_text(
        "[mypy]\n[mypy-torch.*]\nfollow_imports=skip\nignore_missing_imports=1"
    )
    run(
        sys.executable, "-m", "mypy.stubtest", "--mypy-config-file=mypy.ini", "ndwire", cwd=tmp_path
    )


def test_the_command_is_installed_and_starts_copies_of_itself(tmp_path):
    command = Path(sys.executable).with_name("ndwire")
    assert run(command, "--version", cwd=tmp_path).split() == ["ndwire", nd.__version__]
    bench = ["bench", "latency", "udp://127.0.0.1:0", "--size", "32", "--duration", "0.1", "--json"]
    assert json.loads(run(command, *bench, cwd=tmp_path))["p50_us"] > 0
