"""`python -m benchmarks [NAME ...]`: all benchmarks or some, on a GPU if there is one."""

import argparse
import os
from importlib import import_module

import torch

from benchmarks.timing import stamp, table

NAMES = (
    "arms",
    "ltm",
    "probe",
    "pretraining",
    "steps",
    "compiled",
    "verifying",
    "memory",
    "harness",
    "own",
    "scaling",
    "data",
    "report",
    "parallel",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(NAMES))
    names = parser.parse_args().names or NAMES
    if unknown := set(names) - set(NAMES):
        parser.error(f"there is no benchmark {unknown.pop()}. Choose from {', '.join(NAMES)}.")

    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    print(stamp(device), flush=True)
    for name in names:
        torch.manual_seed(0)
        print(f"\n{table(import_module(f'benchmarks.{name}').measure(device))}", flush=True)


if __name__ == "__main__":
    main()
