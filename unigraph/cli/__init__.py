"""The `unigraph` command."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

import unigraph


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="unigraph", description=unigraph.__doc__)
    parser.add_argument("--version", action="version", version=unigraph.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    doctor = commands.add_parser("doctor", help="show what can run here, and why")
    doctor.add_argument("--json", action="store_true", help="print JSON")
    demo = commands.add_parser("demo", help="capture, check, time and dump a small program")
    demo.add_argument("--backend", metavar="B", help="default: the configured one")
    demo.add_argument(
        "--dot", metavar="FILE", default="unigraph-demo.dot", help="default: %(default)s"
    )
    show = commands.add_parser("show", help="summarise or convert a graph saved as JSON")
    show.add_argument("file", metavar="FILE.json")
    show.add_argument("-o", "--output", metavar="OUT", help=".html, .dot, .svg, .png or .json")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    from unigraph.cli import demo, doctor, show  # after parsing, so that --help is quick

    try:
        if arguments.command == "doctor":
            return doctor.run(arguments.json)
        if arguments.command == "show":
            return show.run(arguments.file, arguments.output)
        return demo.run(arguments.backend, arguments.dot)
    except (unigraph.UnigraphError, OSError, ValueError) as error:
        print(f"unigraph: {error}", file=sys.stderr)
        return 1
