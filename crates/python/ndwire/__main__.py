"""The `ndwire` command."""

import signal
import sys

from ._ndwire import run_command


def main() -> int:
    # The command has handlers of its own, and Python's would raise once it has ended in order.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return run_command(sys.argv[1:], [sys.executable, "-P", "-m", "ndwire"])


if __name__ == "__main__":
    sys.exit(main())
