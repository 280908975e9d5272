"""demo."""

import re
import signal
from pathlib import Path

import pytest


def is_running(process_id):
    try:
        return Path(f"/proc/{process_id}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def test_the_demo_learns_and_matches_local_training(ndwire):
    result = ndwire.json("demo")
    assert result["last_loss"] < result["first_loss"] / 2
    assert result["round_trips"]["count"] == 3 * 500


@pytest.mark.parametrize(("ending", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_the_demo_leaves_no_process_behind(ndwire, ending, status):
    demo = ndwire.start("demo", "--passes", 1_000_000)
    opening = "".join(demo.stdout.readline() for _ in range(3))
    children = re.findall(r"(?:process |\[|, )(\d+)\b(?![.:])", opening)
    assert len(children) == 5 and all(map(is_running, children)), opening
    demo.send_signal(ending)
    ndwire.finish(demo, status)
    ndwire.wait_until(lambda: not any(map(is_running, children)))
