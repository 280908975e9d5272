"""Each way to install ndwire, from outside the checkout, runs the main job."""

import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.heavy("minutes of compiling")

ROOT = Path(__file__).parents[2]
TARGET = ROOT / "target/installs"
# The commands are the users' own. Only the optimizer is off, to save time.
ENVIRONMENT = {
    **os.environ,
    "CARGO_TARGET_DIR": str(TARGET),
    "CARGO_PROFILE_RELEASE_OPT_LEVEL": "0",
    "CARGO_PROFILE_RELEASE_LTO": "off",
    "CARGO_PROFILE_RELEASE_CODEGEN_UNITS": "16",
}


@pytest.fixture(autouse=True)
def outside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(*command, cwd=None):
    done = subprocess.run(
        command, cwd=cwd, env=ENVIRONMENT, text=True, capture_output=True, timeout=3600
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build(*command, cwd=None):
    """Runs a command that compiles, on the cores that the suites beside this one leave idle."""
    return run("chrt", "--idle", "0", *command, cwd=cwd)


def first_block(language):
    return (ROOT / "README.md").read_text().split(f"```{language}\n")[1].split("```")[0]


def assert_trains(command):
    result = json.loads(run(command, "demo", "--json"))
    assert result["last_loss"] < result["first_loss"] / 2


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_pip_installs_the_module_its_stubs_and_the_command(source):
    run(sys.executable, "-m", "venv", "venv")
    if source == "wheel":
        build("venv/bin/pip", "wheel", "--no-deps", ROOT)
        run("venv/bin/pip", "install", *Path().glob("ndwire-*.whl"))
    else:
        build("venv/bin/pip", "install", f"git+file://{ROOT}")
    run("venv/bin/python", "-c", first_block("python"))
    assert len([*Path("venv").glob("lib/*/site-packages/ndwire/_ndwire.pyi")]) == 1
    assert_trains("venv/bin/ndwire")


def test_cargo_installs_from_git():
    build("cargo", "install", "--locked", "--root", ".", "--git", f"file://{ROOT}", "ndwire")
    assert_trains("bin/ndwire")


def test_the_packaged_crates_make_the_command():
    libraries = [f"ndwire-{it}" for it in ["frame", "protocol", "transport", "params", "bench"]]
    names = [f"--package={name}" for name in [*libraries, "ndwire"]]
    run("cargo", "package", "--no-verify", "--allow-dirty", *names, cwd=ROOT)
    for crate in (TARGET / "package").glob("*.crate"):
        with tarfile.open(crate) as archive:
            archive.extractall(filter="data")

    def unpacked(name):
        return max(Path().glob(f"{name}-[0-9]*")).resolve()

    patches = [f"--config=patch.crates-io.{it}.path='{unpacked(it)}'" for it in libraries]
    build("cargo", "build", "--release", *patches, cwd=unpacked("ndwire"))
    assert_trains(TARGET / "release/ndwire")


def test_a_project_needs_the_transport_alone():
    run("cargo", "new", "--vcs", "none", "service")
    run("cargo", "add", "--git", f"file://{ROOT}", "ndwire-transport", cwd="service")
    Path("service/src/main.rs").write_text(first_block("rust"))
    build("cargo", "build", "--release", cwd="service")
    run("cargo", "run", "--release", cwd="service")
    tree = run("cargo", "tree", "--prefix", "none", cwd="service")
    crates = {line.split()[0] for line in tree.splitlines()}
    assert "ndwire-protocol" in crates
    assert not crates & {"ndwire-frame", "ndarray", "half", "clap", "ratatui", "pyo3", "numpy"}
