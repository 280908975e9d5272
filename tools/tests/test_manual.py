"""Runs the manual's shell examples as they stand, and accounts for all its other blocks."""

import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

ROOT = Path(__file__).parents[2]
PAGES = {
    str(page.relative_to(ROOT)): page.read_text()
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}

# The shell blocks that are not run here, by their page and how they begin: why, and what covers it.
NOT_RUN = {
    (
        "README.md",
        "cargo install",
    ): "It installs. test_installs.py does so from git and as a wheel.",
    ("README.md", "tools/test"): "It runs this test. .ci/run calls it.",
    ("docs/embedding.md", "cargo add"): "It needs a project. test_installs.py adds from git.",
    ("docs/many-hosts.md", "NDWIRE_KEY_FILE=team.key torchrun"): (
        "It takes two hosts. examples/tests/test_torchrun_digits.py runs it on them."
    ),
    ("docs/performance.md", "cargo run --release --manifest-path benches/peers"): (
        "It builds, and takes minutes. benches/peers/tests/smoke.rs runs each contestant."
    ),
    ("docs/performance.md", "cargo run --release -p ndwire-hosts"): (
        "It builds, and takes a minute. .ci/run only compiles it."
    ),
    ("docs/testing.md", "cargo run --release -p ndwire-simulator"): (
        "It builds, and takes minutes. tools/simulator/tests runs the first seeds."
    ),
    ("docs/testing.md", "cargo install --locked cargo-fuzz"): (
        "It installs, and takes an hour. .ci/run only compiles the targets."
    ),
    ("docs/testing.md", "export RUSTC_BOOTSTRAP"): (
        "It builds the standard library. tools/test runs the same tests without sanitizers."
    ),
    ("docs/testing.md", "NDWIRE_SOAK_SECONDS"): (
        "It takes half an hour. tools/test --all runs it for 20 s."
    ),
}

# The pages whose blocks in other languages are run, and by what.
RUN_ELSEWHERE = {
    ("README.md", "python"): "crates/python/tests/test_package.py",
    ("docs/python.md", "python"): "crates/python/tests/test_package.py",
    ("docs/many-hosts.md", "python"): "examples/tests/test_many_hosts.py",
    ("README.md", "rust"): "crates/transport/src/lib.rs",
    ("docs/embedding.md", "rust"): "crates/params/src/lib.rs",
    ("docs/partitions.md", "rust"): "crates/params/src/lib.rs",
}

# The shapes of the float32 files that the pages assume.
INPUTS = {
    "image.npy": (480, 640),
    "weights.safetensors": (2, 3),
    "first.npy": (1000, 300),
    "second.npy": (1000, 300),
    "gradients.npy": (2, 16),
}

FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)


def shell_blocks(page):
    return [code for language, code in FENCED.findall(PAGES[page]) if language == "sh"]


def blocks_to_run(page):
    beginnings = tuple(beginning for named, beginning in NOT_RUN if named == page)
    return [code for code in shell_blocks(page) if not code.startswith(beginnings)]


def run(host, code):
    """Fails if any command does. Nodes in the background are ended last, and must exit 0 too."""

    def note(job):
        return f"{job[0]}\n{'nodes_run' if 'ndwire serve' in job[0] else 'others_run'}+=($!)"

    script = re.sub(r"^.* &( +#.*)?$", note, code, flags=re.MULTILINE)
    script += """
        for job in "${others_run[@]}"; do wait $job; done
        for job in "${nodes_run[@]}"; do kill $job; wait $job; done
    """
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    host.start("bash", "-euxo", "pipefail", "-c", script, PATH=path).finish()


@pytest.mark.heavy("root")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks_to_run(page)])
def test_the_shell_examples_run(hosts, cwd, page):
    for name, shape in INPUTS.items():
        if name in PAGES[page] and name.endswith(".npy"):
            np.save(cwd / name, np.ones(shape, "f4"))
        elif name in PAGES[page]:
            save_file({"weight": np.ones(shape, "f4")}, cwd / name)
    run(hosts[0], "".join(blocks_to_run(page)))


@pytest.mark.heavy("root")
@pytest.mark.parametrize("line", ["ndwire pub", "ndwire pub &  # a remark", "ndwire serve &"])
def test_a_failed_command_is_noticed(host, line):
    with pytest.raises(AssertionError):
        run(host, f"{line}\nndwire --version\n")


@pytest.mark.parametrize("page", PAGES)
def test_each_block_is_run_or_named(page):
    for code in blocks_to_run(page):
        assert re.search(r"^ndwire ", code, re.MULTILINE), f"name it in NOT_RUN:\n{code}"
    for language, code in FENCED.findall(PAGES[page]):
        is_covered = language in ("sh", "text") or (page, language) in RUN_ELSEWHERE
        assert is_covered, f"nothing runs it:\n{code}"


def test_no_exception_is_out_of_date():
    for page, beginning in NOT_RUN:
        assert sum(it.startswith(beginning) for it in shell_blocks(page)) == 1, (page, beginning)
    for (page, _), runner in RUN_ELSEWHERE.items():
        assert page in (ROOT / runner).read_text(), (page, runner)


@pytest.mark.parametrize("page", PAGES)
def test_the_page_is_listed_and_its_links_lead_somewhere(page):
    assert page == "README.md" or f"]({page})" in PAGES["README.md"]
    for path, anchor in re.findall(
        r"\]\((?!https?:)([^)#]*)#?(.*?)\)", FENCED.sub("", PAGES[page])
    ):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", it).replace(" ", "-") for it in headings]
