"""Prints the time of each operation and of each of its units, and flags the cliffs."""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

from . import calls, commands
from .rig import GIB, Rig

# Files come first: a child's peak memory starts from the peak of this process.
SECTIONS = {
    section.__name__.replace("_", "-"): section
    for section in (
        *(commands.files, commands.sizes, calls.dense, calls.dtypes, calls.strides),
        *(calls.state_dicts, calls.sub_tensors, calls.tables, calls.training),
        *(commands.workers, calls.subscribers),
    )
}


def build() -> str:
    """The release build of this checkout's command."""
    command = ["cargo", "build", "--release", "--package", "ndwire", "--message-format", "json"]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[4])
    messages = map(json.loads, output.splitlines())
    return str(next(it["executable"] for it in messages if it.get("executable")))


def parse() -> argparse.Namespace:
    listing = "\n".join(f"  {name:12} {it.__doc__}" for name, it in SECTIONS.items())
    parser = argparse.ArgumentParser(
        "ndwire-peers sweep",
        description=__doc__,
        epilog=f"sections:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("sections", nargs="*", help="run only these")
    parser.add_argument("--millis", type=int, default=80, help="how long each point is measured")
    parser.add_argument("--factor", type=float, default=1.6, help="how steep a cliff is")
    parser.add_argument("--largest", type=int, default=GIB, help="the most bytes in one message")
    parser.add_argument("--ndwire", help="the command to measure, in place of building one")
    parser.add_argument("--json", type=Path, help="also write every point to this file")
    args = parser.parse_args()
    if unknown := set(args.sections) - set(SECTIONS):
        parser.error(f"there is no section {min(unknown)}; see --help")
    return args


def main() -> None:
    args, done = parse(), []
    binary = args.ndwire or build()
    for name, section in SECTIONS.items():
        if args.sections and name not in args.sections:
            continue
        with tempfile.TemporaryDirectory() as folder:
            for series in section(Rig(binary, Path(folder), args.millis / 1e3, args.largest)):
                series.run(args.factor)
                done.append(series)
                print(series, end="\n\n", flush=True)
                if args.json:
                    args.json.write_text(json.dumps([it.as_json() for it in done], indent=1))
    cliffs = [f"  {it.name}, {c.point.label}: {c.account}" for it in done for c in it.cliffs]
    print(f"cliffs: {len(cliffs)}", *cliffs, sep="\n")


main()
