"""Measures forebay beside its peers, checks every result and prints Markdown."""

import argparse
import math
import sys
import tempfile
from pathlib import Path

from benchmarks import engines, latency, load, read, report, scale, upkeep, write
from benchmarks.answers import WrongAnswerError
from benchmarks.runner import Run

SUITES = {
    suite.__name__.removeprefix("benchmarks."): suite
    for suite in (write, engines, read, load, latency, scale, upkeep)
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    names = [name for suite in SUITES.values() for name in suite.NAMES]
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)} (default: all)")
    add("--rounds", type=int, default=3, metavar="N", help="measurements of each row (default: 3)")
    add("--scale", type=float, default=1, metavar="F", help="multiplies the rows and the keys")
    add("--only", nargs="+", choices=names, metavar="NAME", help=f"rows to run: {', '.join(names)}")
    add("--dir", type=Path, default="/var/tmp", help="on the disk to measure (default: /var/tmp)")
    arguments = parser.parse_args()

    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"unknown suite {min(unknown)!r}; choose from {', '.join(SUITES)}")
    if arguments.rounds < 1 or not 0 < arguments.scale < math.inf:
        parser.error("--rounds and --scale must be positive")
    if not arguments.dir.is_dir():
        parser.error(f"--dir {arguments.dir} is not a folder")
    arguments.suites = arguments.suites or list(SUITES)
    offered = [name for suite in arguments.suites for name in SUITES[suite].NAMES]
    arguments.only = arguments.only or offered
    if foreign := set(arguments.only) - set(offered):
        parser.error(f"{min(foreign)!r} is in another suite; choose from {', '.join(offered)}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    print(report.machine(arguments.rounds, arguments.scale), flush=True)
    for suite in (SUITES[name] for name in arguments.suites):
        names = [name for name in suite.NAMES if name in arguments.only]
        if not names:
            continue
        with tempfile.TemporaryDirectory(prefix="benchmark-", dir=arguments.dir) as folder:
            for section in suite.sections(
                Run(arguments.rounds, arguments.scale, Path(folder)), names
            ):
                print(section, flush=True)


if __name__ == "__main__":
    try:
        main()
    except WrongAnswerError as error:
        sys.exit(f"error: {error}")
    except ModuleNotFoundError as error:
        sys.exit(f"error: {error}. Install forebay and benchmarks/requirements.txt.")
