"""Frames at 30 Hz, to a recorder that keeps each one and a slow controller that takes the newest.

Start the three in any order. They share memory:

    python camera.py record frames &
    python camera.py control &
    python camera.py film

Across hosts, give each of them the camera's address and one key, from `ndwire keygen team.key`:

    NDWIRE_KEY_FILE=team.key python camera.py --channel fanout://CAMERA_HOST:7000 film
"""

import argparse
import time
from pathlib import Path

import ndwire as nd
import numpy as np
from numpy.typing import NDArray

RATE = 30
TIMEOUT = 60.0


def capture(number: int) -> NDArray[np.uint8]:
    """Stands for a camera: 640 by 480 in colour, and no two frames alike."""
    return np.random.default_rng(number).integers(256, size=(480, 640, 3), dtype=np.uint8)


def film(channel: str, frames: int, subscribers: int) -> None:
    # Leaving the block waits until the subscribers have what was sent.
    with nd.Publisher(channel, timeout=TIMEOUT) as publisher:
        print(f"filming on {publisher.channel}")
        publisher.wait_for(subscribers)  # One that joins later misses the frames before.
        start = time.monotonic()
        for number in range(frames):
            time.sleep(max(0.0, start + number / RATE - time.monotonic()))
            publisher.send({"image": capture(number)}, meta={"number": number})


def record(channel: str, folder: Path) -> None:
    """Gets every frame. If it falls far behind, the camera waits."""
    folder.mkdir(parents=True)
    count = 0
    with nd.Subscriber(channel, until_end=True, timeout=TIMEOUT) as subscriber:
        for frame in subscriber:
            np.save(folder / f"{count:06}.npy", frame["image"])
            count += 1
    print(f"recorded {count} frames")


def control(channel: str) -> None:
    """Gets the newest frame, and holds up nobody."""
    with nd.Subscriber(channel, latest=True, until_end=True, timeout=TIMEOUT) as subscriber:
        for frame in subscriber:
            number, brightness = frame.meta["number"], frame["image"].mean()
            print(f"frame {number}: skipped {frame.skipped}, brightness {brightness:.6f}")
            time.sleep(0.1)  # Stands for a model that takes three frames' time.


def main() -> None:
    parser = argparse.ArgumentParser(description="A camera, its recorder and its controller.")
    parser.add_argument("--channel", default="ipc://camera")
    roles = parser.add_subparsers(dest="role", required=True)
    camera = roles.add_parser("film", help="send frames")
    camera.add_argument("--frames", type=int, default=150)
    camera.add_argument("--subscribers", type=int, default=2, help="how many to wait for")
    recorder = roles.add_parser("record", help="save every frame")
    recorder.add_argument("folder", type=Path, help="a new folder")
    roles.add_parser("control", help="look at the newest frame, slowly")
    args = parser.parse_args()

    if args.role == "film":
        film(args.channel, args.frames, args.subscribers)
    elif args.role == "record":
        record(args.channel, args.folder)
    else:
        control(args.channel)


if __name__ == "__main__":
    main()
