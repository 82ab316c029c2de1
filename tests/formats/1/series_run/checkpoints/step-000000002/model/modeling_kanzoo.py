"""This model's code is the kanzoo package, which must be installed."""

from kanzoo import *  # noqa: F403
