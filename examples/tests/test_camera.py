import re
import signal
import sys
from uuid import uuid4

import numpy as np
import pytest
from camera import capture

FRAMES = 90


@pytest.mark.parametrize("channel", ["ipc://camera-{}", "fanout://127.0.0.1:0"])
def test_the_recorder_gets_every_frame_and_the_controller_the_newest(start, tmp_path, channel):
    example, folder = [sys.executable, "camera.py", "--channel"], tmp_path / "frames"
    camera = start(*example, channel.format(uuid4().hex), "film", "--frames", FRAMES)
    channel = camera.expect(r"filming on (\S+)\n")[1]
    recorder = start(*example, channel, "record", folder)
    controller = start(*example, channel, "control")

    # Stopped for more frames than a stream buffers, it must skip however slow the machine is.
    controller.expect("^frame")
    controller.process.send_signal(signal.SIGSTOP)
    recorder.until((folder / f"{FRAMES // 2:06}.npy").exists)
    controller.process.send_signal(signal.SIGCONT)

    camera.finish()
    recorder.finish()
    files = sorted(folder.iterdir())
    assert len(files) == FRAMES
    for number, file in enumerate(files):
        np.testing.assert_array_equal(np.load(file), capture(number), strict=True)

    seen = re.findall(r"frame (\d+): skipped (\d+), brightness (\S+)", controller.finish())
    accounted_for = 0
    for number, skipped, brightness in seen:
        assert int(number) == accounted_for + int(skipped)
        assert brightness == f"{capture(int(number)).mean():.6f}"
        accounted_for += int(skipped) + 1
    assert accounted_for == FRAMES
    assert len(seen) < FRAMES
