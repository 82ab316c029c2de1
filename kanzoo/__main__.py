"""The entry point of `python -m kanzoo`."""

from kanzoo.cli.main import main

main()
