"""Draws docs/kan.png: `python docs/draw_kan.py`."""

import itertools
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

NODE_HEIGHTS = [(-0.9, 0.9), (-1.25, 0, 1.25), (0,)]
LAYER_SPACING = 3
BOX_SIZE = 0.39
LEARNED_COLOR = "C3"
SAMPLES = np.linspace(-1, 1, 60)


def draw_function(axes, center, values, color):
    corner = center - BOX_SIZE / 2
    inset = axes.inset_axes([*corner, BOX_SIZE, BOX_SIZE], transform=axes.transData, xticks=[], yticks=[])
    inset.plot(SAMPLES, values, color=color)
    inset.margins(0.15)


def draw_network(axes, is_kan):
    generator = np.random.default_rng(3)
    layers = [[np.array([LAYER_SPACING * index, y]) for y in heights] for index, heights in enumerate(NODE_HEIGHTS)]
    for sources, targets in itertools.pairwise(layers):
        for source, target in itertools.product(sources, targets):
            color, width = ("0.6", 1) if is_kan else (LEARNED_COLOR, generator.uniform(0.5, 4))
            axes.plot(*np.transpose([source, target]), color=color, linewidth=width)
            if is_kan:
                position = 0.5 if len(targets) == 1 else 0.735
                coefficients = generator.normal(size=5) / np.arange(1, 6)
                values = np.polynomial.chebyshev.chebval(SAMPLES, coefficients)
                draw_function(axes, source + position * (target - source), values, LEARNED_COLOR)
    for index, nodes in enumerate(layers):
        for node in nodes:
            if index == 1 and not is_kan:
                draw_function(axes, node, np.maximum(SAMPLES, 0), "black")
            else:
                outline = {"boxstyle": "circle", "facecolor": "white"}
                axes.text(*node, "+" if index else "x", ha="center", va="center", size=13, bbox=outline)
    axes.set(xlim=(-0.4, 6.4), ylim=(-1.6, 1.6), aspect="equal")
    axes.set_axis_off()


figure = Figure(figsize=(10, 2.8), layout="constrained")
mlp_axes, kan_axes = figure.subplots(1, 2)
draw_network(mlp_axes, is_kan=False)
draw_network(kan_axes, is_kan=True)
mlp_axes.set_title("MLP: learned weights, fixed activations")
kan_axes.set_title("KAN: a learned function on each edge")
figure.savefig(Path(__file__).with_name("kan.png"), dpi=90)
