"""Pretrain a KAN GPT: `accelerate launch train/gpt.py [--config FILE] [--data.path PATH] ...`. See `--help`."""

import sys

from kanzoo.cli.main import main

if __name__ == "__main__":
    main(["train", "gpt", *sys.argv[1:]])
