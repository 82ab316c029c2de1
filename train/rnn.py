"""Train a recurrent KAN: `accelerate launch train/rnn.py [--config FILE] [--data.path PATH] ...`. See `--help`."""

import sys

from kanzoo.cli.main import main

if __name__ == "__main__":
    main(["train", "rnn", *sys.argv[1:]])
