"""Train a classifier: `accelerate launch train/vision.py [--config FILE] [--data.path PATH] ...`. See `--help`."""

import sys

from kanzoo.cli.main import main

if __name__ == "__main__":
    main(["train", "vision", *sys.argv[1:]])
