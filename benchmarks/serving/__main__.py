"""Prints the tables of docs/serving.md."""

import argparse
import importlib
import os

from benchmarks import environment

TABLES = ["one_chip", "eight_chips", "layouts"]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.serving", description=__doc__)
    parser.add_argument("--only", action="append", choices=TABLES)
    tables = parser.parse_args().only or TABLES
    os.environ.update(environment.VARIABLES)
    for name in tables:
        importlib.import_module(f"benchmarks.serving.{name}").main()


main()
