"""Times one part of segshot beside its baseline or its peers, in one run, and prints a table.

python -m bench.speed upernet --sizes 448
"""

import argparse
from typing import Any

from engine import cli

from . import (
    adaptation_cost,
    features,
    file_work,
    gfss_speed,
    host_cost,
    learning_speed,
    page_speed,
    ssformer_speed,
    upernet_speed,
)

PARTS: dict[str, Any] = {
    "features": features,
    "learning": learning_speed,
    "files": file_work,
    "page": page_speed,
    "gfss": gfss_speed,
    "upernet": upernet_speed,
    "ssformer": ssformer_speed,
    "host": host_cost,
    "adaptation": adaptation_cost,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parts = parser.add_subparsers(dest="part", required=True)
    for name, module in PARTS.items():
        module.add_flags(parts.add_parser(name, help=module.__doc__.splitlines()[0]))
    args = parser.parse_args()
    PARTS[args.part].run(args)


if __name__ == "__main__":
    cli.run_main(main)
