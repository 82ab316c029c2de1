"""Solve a differential equation: `accelerate launch train/pde.py [--data.problem FILE.py] ...`. See `--help`."""

import sys

from kanzoo.cli.main import main

if __name__ == "__main__":
    main(["train", "pde", *sys.argv[1:]])
