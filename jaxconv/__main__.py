"""Checks that jaxconv works on this machine. Given a layer's sizes, it also times that layer beside lax."""

import argparse
import sys
from collections.abc import Sequence

from jaxconv.cli import health, layer


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m jaxconv", description=__doc__)
    layer.add_options(parser)
    described = layer.parse(parser, parser.parse_args(argv))
    if not health.report():
        return 1
    if described:
        return layer.compare(described)
    return 0


if __name__ == "__main__":
    sys.exit(main())
