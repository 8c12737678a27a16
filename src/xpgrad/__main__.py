"""`python -m xpgrad check`."""

import argparse
import sys

from xpgrad.selftest import check


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m xpgrad")
    command = parser.add_subparsers(dest="command", required=True).add_parser(
        "check", help="list versions and devices, and test each fast kernel"
    )
    command.add_argument(
        "--device",
        action="append",
        help='"cpu", "cuda" or "cuda:N", which then has to exist (default: the CPU and each GPU)',
    )
    return 0 if check(parser.parse_args(arguments).device) else 1


if __name__ == "__main__":
    sys.exit(main())
