import re
from pathlib import Path

EXAMPLES = Path(__file__).parent.parent


def unindented(text):
    # A docstring doubles its backslashes.
    return "\n".join(line.strip() for line in text.replace("\\\\", "\\").splitlines())


def test_each_code_block_of_the_page_is_from_an_example():
    page = (EXAMPLES.parent / "docs/many-hosts.md").read_text()
    sources = [unindented(file.read_text()) for file in EXAMPLES.glob("*.py")]
    blocks = re.findall(r"^```\w*\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    assert blocks
    for block in blocks:
        assert any(unindented(block) in source for source in sources), block
