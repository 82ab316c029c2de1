"""Imports pykan layers: masked splines and symbolic edges, scaled sums, multiplication nodes, then scaled nodes."""

from pathlib import Path
from typing import Any

import torch
import yaml

from kanzoo.errors import KanzooError, check_choice, summarize_error
from kanzoo.layers.stack import LayerSpec
from kanzoo.models.importers.weights import ImportedLayer, SourceWeights, pack_basis_major, select_spline_basis

KEY_SUFFIX = "act_fun.0.coef"

# After `prune_input`, pykan saves the base module instead of its name.
_BASE_ACTIVATIONS = {"silu": "silu", "SiLU": "silu", "identity": "identity", "Identity": "identity", "zero": None}


class _PlainDataLoader(yaml.SafeLoader):
    """Reads a Python tuple as a list, and any other Python object as its class name, without constructing it."""


def _construct_plain_value(loader: _PlainDataLoader, tag: str, node: yaml.SequenceNode) -> list[object] | str:
    if tag == "tuple":
        return loader.construct_sequence(node, deep=True)
    return tag.rpartition(".")[2]


_PlainDataLoader.add_multi_constructor("tag:yaml.org,2002:python/", _construct_plain_value)


def read_layers(weights: SourceWeights) -> list[ImportedLayer]:
    config = _read_config(Path(str(weights.path).removesuffix("_state") + "_config.yml"))
    check_choice("pykan base function", config["base_fun_name"], _BASE_ACTIVATIONS)
    layers: list[ImportedLayer] = []
    while f"act_fun.{len(layers)}.coef" in weights.tensors:
        layers.append(_read_layer(weights, config, len(layers)))
    return layers


def _read_config(path: Path) -> dict[str, Any]:
    try:
        return yaml.load(path.read_text(encoding="utf-8"), _PlainDataLoader)
    except (OSError, yaml.YAMLError) as error:
        raise KanzooError(
            f"Cannot read {path}, which saveckpt writes next to the state dict: {summarize_error(error)}"
        ) from error


def _read_layer(weights: SourceWeights, config: dict[str, Any], index: int) -> ImportedLayer:
    base = _BASE_ACTIVATIONS[config["base_fun_name"]]
    # The scale and shift of each sum ("subnode") are folded into its incoming edges.
    sum_scale = weights.pop_tensor(f"subnode_scale_{index}")
    edge_scale = weights.pop_tensor(f"act_fun.{index}.mask").T * sum_scale[:, None]
    base_weight = weights.pop_tensor(f"act_fun.{index}.scale_base").T
    spline_scale = weights.pop_tensor(f"act_fun.{index}.scale_sp").T
    coefficients = weights.pop_tensor(f"act_fun.{index}.coef").transpose(0, 1) * (edge_scale * spline_scale)[..., None]
    out_features, in_features, function_count = coefficients.shape
    basis, options, tensors = select_spline_basis(weights.pop_tensor(f"act_fun.{index}.grid"), function_count, base)
    tensors |= {
        "edges.weight": pack_basis_major(coefficients, edge_scale * base_weight if base else None),
        "edges.bias": weights.pop_tensor(f"subnode_bias_{index}"),
        "node_affine.scale": weights.pop_tensor(f"node_scale_{index}"),
        "node_affine.shift": weights.pop_tensor(f"node_bias_{index}"),
    }

    symbolic_mask = weights.pop_tensor(f"symbolic_fun.{index}.mask")
    if not config["symbolic_enabled"]:
        symbolic_mask = torch.zeros_like(symbolic_mask)
    # The last axis holds (a, b, c, d) of `c * f(a * x + b) + d`.
    affine = weights.pop_tensor(f"symbolic_fun.{index}.affine").clone()
    affine[..., 2:] *= (symbolic_mask * sum_scale[:, None])[..., None]
    symbolic_edges = [
        [output_index, input_index, str(config[f"symbolic.funs_name.{index}"][output_index][input_index])]
        for output_index, input_index in symbolic_mask.nonzero().tolist()
    ]
    if symbolic_edges:
        tensors["symbolic.affine"] = affine[symbolic_mask != 0]

    node_count = len(tensors["node_affine.scale"])
    mult_arity = config["mult_arity"]
    if isinstance(mult_arity, int):
        # A multiplication node takes `mult_arity - 1` more sums than an addition node.
        product_arities = [mult_arity] * ((out_features - node_count) // max(1, mult_arity - 1))
    else:
        product_arities = list(mult_arity[index + 1])
    sum_count = node_count - len(product_arities)
    spec = LayerSpec(in_features, sum_count, product_arities, basis, options, symbolic=symbolic_edges, node_affine=True)
    return ImportedLayer(spec, tensors)
