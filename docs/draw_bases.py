"""Draws docs/bases.png: `python docs/draw_bases.py`."""

from pathlib import Path

import torch
from matplotlib.figure import Figure

import kanzoo
from kanzoo.bases import BASE_ACTIVATIONS, create_basis
from kanzoo.bases.mother_wavelets import WAVELETS

x = torch.linspace(-4, 4, 801)
panels = {name: create_basis(name).functions(x) for name in kanzoo.list_bases()}
knots = torch.tensor([[-4, -3, -2, -1.2, -0.4, 0, 0.4, 1.2, 2, 3, 4]])
panels["uneven_bspline"] = create_basis("uneven_bspline").functions(x[:, None], knots)
for wavelet in ("mexican_hat", "haar", "morlet", "dog"):
    panels[f"wavelet, {wavelet} (2 levels)"] = create_basis("wavelet", wavelet=wavelet, levels=2).functions(x)
del panels["wavelet"]
starts = [kanzoo.KANActivation(1, basis="rational", init=init) for init in ("gelu", "silu", "relu")]
panels["rational (starting curves)"] = [layer(x[:, None]).detach() for layer in starts]
panels["wavkan (the five wavelets)"] = [wavelet(x) for wavelet in WAVELETS.values()]
panels["base activations"] = [activation(x) for activation in BASE_ACTIVATIONS.values()]

figure = Figure(figsize=(13, 7.5), layout="constrained")
for axes, (title, curves) in zip(figure.subplots(4, 5, sharex=True).flat, panels.items(), strict=True):
    for curve in curves:
        axes.plot(x, curve, linewidth=1.2)
    axes.set_title(title, fontsize=11)
figure.savefig(Path(__file__).with_name("bases.png"), dpi=90)
