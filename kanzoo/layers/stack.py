"""One layer of `KAN`: its edges, its sum and product nodes, and the optional modules that imported models need."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from kanzoo.errors import check_int
from kanzoo.layers.base import KANModule
from kanzoo.layers.families import create_edge_layer, resolve_basis_options
from kanzoo.layers.symbolic import SymbolicEdges


@dataclass
class LayerSpec:
    """The configuration of a `StackLayer`, which determines the shapes of all its tensors.

    Args:
        in_features: The number of inputs.
        sums: The number of nodes that sum their edges.
        products: For each product node, the number of sums that it multiplies. These nodes follow the sum nodes.
        basis: The name of the edges' basis.
        options: The options of the basis.
        bias: Whether the edges have a bias.
        norm: Whether a LayerNorm is applied to the input of the edges (FastKAN).
        shortcut: Whether a linear map of the SiLU of the unnormalized input is added (FastKAN).
        symbolic: The `(output, input, name)` of each edge to which a named function is added (pykan).
        node_affine: Whether each node has a scale and a shift (pykan).
        masked: Whether the edges have a mask, which disables some of them.
    """

    in_features: int
    sums: int
    products: list[int] = field(default_factory=list)
    basis: str = "bspline"
    options: dict[str, Any] = field(default_factory=dict)
    bias: bool = True
    norm: bool = False
    shortcut: bool = False
    symbolic: list[list[int | str]] = field(default_factory=list)
    node_affine: bool = False
    masked: bool = False

    def __post_init__(self) -> None:
        check_int("A layer's number of sums", self.sums, 0 if self.products else 1)
        for arity in self.products:
            check_int("A multiplication node's arity", arity, 2)
        self.options = resolve_basis_options(self.basis, self.options)

    @property
    def out_features(self) -> int:
        return self.sums + len(self.products)


class NodeAffine(KANModule):
    """A learnable scale and shift for each node."""

    def __init__(self, node_count: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.ones(node_count))
        self.shift = nn.Parameter(torch.zeros(node_count))

    def create_initial_tensors(self) -> dict[str, Tensor]:
        return {"scale": torch.ones_like(self.scale), "shift": torch.zeros_like(self.shift)}

    def forward(self, x: Tensor) -> Tensor:
        return torch.addcmul(self.shift, x, self.scale)


class StackLayer(nn.Module):
    """Edges followed by nodes. The edges have one output for each sum node and for each factor of a product node."""

    def __init__(self, spec: LayerSpec) -> None:
        super().__init__()
        self.sums = spec.sums
        self.products = list(spec.products)
        in_features = spec.in_features
        edge_outputs = spec.sums + sum(spec.products)
        self.norm = nn.LayerNorm(in_features) if spec.norm else None
        self.edges = create_edge_layer(in_features, edge_outputs, spec.bias, spec.basis, spec.options)
        self.edges.mask = self.edges.get_active_edges() if spec.masked else None
        self.shortcut = nn.Linear(in_features, edge_outputs, bias=False) if spec.shortcut else None
        self.symbolic = SymbolicEdges(in_features, edge_outputs, spec.symbolic) if spec.symbolic else None
        self.node_affine = NodeAffine(spec.out_features) if spec.node_affine else None

    def get_spec(self) -> LayerSpec:
        """Return the current configuration, including changes made after construction."""
        edges = self.edges
        return LayerSpec(
            in_features=edges.in_features,
            sums=self.sums,
            products=list(self.products),
            basis=edges.basis_name,
            options=edges.get_options(),
            bias=edges.bias is not None,
            norm=self.norm is not None,
            shortcut=self.shortcut is not None,
            symbolic=[] if self.symbolic is None else [list(edge) for edge in self.symbolic.edges],
            node_affine=self.node_affine is not None,
            masked=edges.mask is not None,
        )

    def evaluate_edges(self, x: Tensor, outputs: slice = slice(None)) -> Tensor:
        """Return each edge's value, with its shortcut and symbolic terms, as `(rows, edge outputs, in_features)`."""
        values = self.edges.evaluate_edges(x if self.norm is None else self.norm(x), outputs)
        if self.shortcut is not None:
            values = values + self.shortcut.weight[outputs] * nn.functional.silu(x)[:, None]
        return values if self.symbolic is None else values + self.symbolic.evaluate_edges(x)[:, outputs]

    def get_active_edges(self) -> Tensor:
        """Return `(edge outputs, in_features)`, true where an edge is unmasked or has a shortcut or symbolic term."""
        is_active = self.edges.get_active_edges().clone()
        if self.shortcut is not None:
            is_active |= self.shortcut.weight != 0
        if self.symbolic is not None:
            for output_index, input_index, _ in self.symbolic.edges:
                is_active[output_index, input_index] = True
        return is_active

    def get_node_indices(self) -> list[int]:
        """Return the index of the node that each edge output feeds."""
        indices = list(range(self.sums))
        for node_index, arity in enumerate(self.products, start=self.sums):
            indices += [node_index] * arity
        return indices

    def forward(self, x: Tensor) -> Tensor:
        y = self.edges(x if self.norm is None else self.norm(x))
        if self.shortcut is not None:
            y = y + self.shortcut(nn.functional.silu(x))
        if self.symbolic is not None:
            y = y + self.symbolic(x)
        if self.products:
            sums, *factor_groups = y.split([self.sums, *self.products], dim=-1)
            y = torch.cat([sums, *(factors.prod(-1, keepdim=True) for factors in factor_groups)], dim=-1)
        return y if self.node_affine is None else self.node_affine(y)
