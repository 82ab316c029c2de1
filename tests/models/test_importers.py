import numpy as np
import pytest
import torch
import torch.nn.functional as F
import yaml
from helpers import WAVELET_FORMULAS, evaluate_scipy_splines
from safetensors.torch import load_file, save_file

import kanzoo


def check_import(path, source, x, expected, tmp_path, **options):
    model = kanzoo.import_weights(path, source, **options)
    assert (model(x) - expected).abs().max() < 1e-5
    model.save_pretrained(tmp_path / "saved")
    assert (kanzoo.from_pretrained(tmp_path / "saved")(x) - model(x)).abs().max() < 1e-6
    model(x).square().sum().backward()
    assert all(parameter.grad.abs().sum() > 0 for parameter in model.parameters())


def test_import_weights_reads_files_saved_by_source_libraries(outside_data, tmp_path):
    directories = [path for path in (outside_data / "fixtures").iterdir() if path.is_dir()]
    assert directories
    for directory in directories:
        source, _, variant = directory.name.partition(".")
        case = load_file(directory / "case.safetensors")
        options = {"wavelet": variant} if source == "wav-kan" else {}
        path = directory / ("model" if source == "pykan" else "state.pt")
        check_import(path, source, case["x"], case["y"], tmp_path, **options)


def sample_weights(*shape):
    return 0.3 * torch.randn(shape)


def evaluate_splines(x, knots, degree):
    features = [
        evaluate_scipy_splines(input_knots.double().numpy(), degree, column.numpy())
        for input_knots, column in zip(knots, x.T, strict=True)
    ]
    return torch.tensor(np.stack(features, axis=1))


def create_knots(in_features, grid_size, degree, is_uniform):
    knots = (torch.arange(-degree, grid_size + degree + 1) * (2 / grid_size) - 1).repeat(in_features, 1)
    return knots if is_uniform else knots + torch.rand(knots.shape) / grid_size


# Each `create_*_layer` returns a layer's state dict, with its library's keys, and its float64 output for `x`.


def create_efficient_kan_layer(x, out_features, grid_size, degree, is_uniform, has_scaler):
    in_features = x.shape[1]
    tensors = {
        "base_weight": sample_weights(out_features, in_features),
        "spline_weight": sample_weights(out_features, in_features, grid_size + degree),
        "grid": create_knots(in_features, grid_size, degree, is_uniform),
    }
    spline_weight = tensors["spline_weight"].double()
    if has_scaler:
        tensors["spline_scaler"] = sample_weights(out_features, in_features)
        spline_weight = spline_weight * tensors["spline_scaler"][..., None]
    spline_output = torch.einsum("rik,oik->ro", evaluate_splines(x, tensors["grid"], degree), spline_weight)
    return tensors, F.silu(x) @ tensors["base_weight"].double().T + spline_output


def create_fastkan_layer(x, out_features, grid_size, has_norm, has_base):
    in_features = x.shape[1]
    tensors = {
        "rbf.grid": torch.linspace(-3, 2, grid_size),
        "spline_linear.weight": sample_weights(out_features, in_features * grid_size),
    }
    basis_inputs = x
    if has_norm:
        tensors |= {"layernorm.weight": 1 + sample_weights(in_features), "layernorm.bias": sample_weights(in_features)}
        basis_inputs = F.layer_norm(x, (in_features,)) * tensors["layernorm.weight"] + tensors["layernorm.bias"]
    base_output = 0
    if has_base:
        tensors["base_linear.weight"] = sample_weights(out_features, in_features)
        tensors["base_linear.bias"] = sample_weights(out_features)
        base_output = F.silu(x) @ tensors["base_linear.weight"].double().T + tensors["base_linear.bias"]
    spacing = 5 / (grid_size - 1)
    gaussians = torch.exp(-(((basis_inputs[..., None] - tensors["rbf.grid"]) / spacing) ** 2))
    return tensors, base_output + gaussians.flatten(1) @ tensors["spline_linear.weight"].double().T


def create_chebykan_layer(x, out_features, degree):
    coefficients = sample_weights(x.shape[1], out_features, degree + 1) / degree
    degrees = torch.arange(degree + 1)
    polynomials = torch.cos(x.tanh().acos()[..., None] * degrees)
    output = torch.einsum("rik,iok->ro", polynomials, coefficients.double())
    return {"cheby_coeffs": coefficients, "arange": degrees}, output


def create_wavkan_layer(x, out_features, wavelet):
    in_features = x.shape[1]
    names = ("translation", "weight1", "wavelet_weights")
    tensors = {name: sample_weights(out_features, in_features) for name in names}
    tensors["scale"] = (1 + torch.rand_like(tensors["weight1"])) * tensors["weight1"].sign()
    norm = torch.nn.BatchNorm1d(out_features).eval().requires_grad_(False)
    for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        tensor.uniform_(0.5, 1.5)
    tensors |= {f"bn.{name}": tensor.clone() for name, tensor in norm.state_dict().items()}
    values = WAVELET_FORMULAS[wavelet](((x[:, None] - tensors["translation"]) / tensors["scale"]).numpy())
    window = np.hamming(in_features) if wavelet == "shannon" else 1
    return tensors, norm.double()((torch.tensor(values * window) * tensors["wavelet_weights"]).sum(2))


LAYER_FACTORIES = {
    "efficient-kan": create_efficient_kan_layer,
    "fastkan": create_fastkan_layer,
    "chebykan": create_chebykan_layer,
    "wav-kan": create_wavkan_layer,
}
CASES = [
    *(
        (
            "efficient-kan",
            {"grid_size": grid_size, "degree": degree, "is_uniform": is_uniform, "has_scaler": has_scaler},
        )
        for grid_size, degree in [(1, 1), (5, 3), (12, 2), (50, 5)]
        for is_uniform, has_scaler in [(True, True), (False, False)]
    ),
    *(
        ("fastkan", {"grid_size": 13, "has_norm": has_norm, "has_base": has_base})
        for has_norm in (True, False)
        for has_base in (True, False)
    ),
    *(("chebykan", {"degree": degree}) for degree in (1, 9)),
    *(("wav-kan", {"wavelet": wavelet}) for wavelet in WAVELET_FORMULAS),
]


@pytest.mark.parametrize(("source", "settings"), CASES, ids=str)
@pytest.mark.parametrize("prefixes", [[""], ["module.layers.9.", "module.layers.10."]], ids=["layer", "stack"])
def test_import_weights_infers_sizes_grids_and_degrees(source, settings, prefixes, tmp_path):
    x = torch.randn(64, 6)
    state_dict = {}
    y = x.double()
    for prefix, out_features in zip(prefixes, (4, 2), strict=False):
        tensors, y = LAYER_FACTORIES[source](y, out_features, **settings)
        # Later layers come first, so the importer must sort the keys.
        state_dict = {prefix + name: tensor for name, tensor in tensors.items()} | state_dict
    torch.save(state_dict, tmp_path / "state.pt")
    options = settings if source == "wav-kan" else {}
    check_import(tmp_path / "state.pt", source, x, y, tmp_path, **options)


def save_pykan_layer(directory, x, mult_arity, product_arities, extra_yaml=""):
    """Save a layer with an addition node, multiplication nodes and two symbolic edges, and return its output."""
    in_features = x.shape[1]
    sum_count = 1 + sum(product_arities)
    node_count = 1 + len(product_arities)
    edges = {
        "grid": create_knots(in_features, grid_size=7, degree=2, is_uniform=False),
        "coef": sample_weights(in_features, sum_count, 9),
        "mask": torch.ones(in_features, sum_count),
        "scale_base": sample_weights(in_features, sum_count),
        "scale_sp": sample_weights(in_features, sum_count),
    }
    edges["mask"][0, 1] = edges["mask"][1, 0] = 0
    function_names = [["0"] * in_features for _ in range(sum_count)]
    function_names[1][0] = "sin"
    function_names[0][2] = "x^2"
    function_names[2][2] = "log"  # masked out
    symbolic_mask = torch.zeros(sum_count, in_features)
    symbolic_mask[1, 0] = symbolic_mask[0, 2] = 1
    affine = 2 * sample_weights(sum_count, in_features, 4)
    state_dict = {f"act_fun.0.{name}": tensor for name, tensor in edges.items()}
    state_dict |= {
        "symbolic_fun.0.mask": symbolic_mask,
        "symbolic_fun.0.affine": affine,
        "subnode_scale_0": 1 + sample_weights(sum_count),
        "subnode_bias_0": 1 + sample_weights(sum_count),
        "node_scale_0": 1 + sample_weights(node_count),
        "node_bias_0": 1 + sample_weights(node_count),
    }
    torch.save(state_dict, directory / "model_state")
    config = {
        "base_fun_name": "silu",
        "mult_arity": mult_arity,
        "symbolic_enabled": True,
        "symbolic.funs_name.0": function_names,
        "grid_range": (-1, 1),
        "grid": np.int64(7),
    }
    (directory / "model_config.yml").write_text(yaml.dump(config) + extra_yaml)

    x = x.double()
    splines = torch.einsum("rik,iok->rio", evaluate_splines(x, edges["grid"], 2), edges["coef"].double())
    sums = (edges["mask"] * (edges["scale_base"] * F.silu(x)[..., None] + edges["scale_sp"] * splines)).sum(1)
    for output_index, input_index, function in [(1, 0, torch.sin), (0, 2, torch.square)]:
        a, b, c, d = affine[output_index, input_index]
        sums[:, output_index] += c * function(a * x[:, input_index] + b) + d
    sums = sums * state_dict["subnode_scale_0"] + state_dict["subnode_bias_0"]
    nodes = torch.stack([factors.prod(1) for factors in sums.split([1, *product_arities], dim=1)], dim=1)
    return nodes * state_dict["node_scale_0"] + state_dict["node_bias_0"]


@pytest.mark.parametrize(("mult_arity", "product_arities"), [(3, [3, 3]), ([[], [2, 3]], [2, 3])])
def test_import_weights_reads_pykan_symbolic_edges_and_products(mult_arity, product_arities, tmp_path):
    x = torch.randn(64, 3)
    y = save_pykan_layer(tmp_path, x, mult_arity, product_arities)
    for name in ("model", "model_state"):
        check_import(tmp_path / name, "pykan", x, y, tmp_path)


class CreatesFileOnUnpickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_import_weights_executes_no_code_from_file(tmp_path):
    marker_path = tmp_path / "executed"
    state_dict = {"cheby_coeffs": torch.ones(2, 2, 2), "object": CreatesFileOnUnpickle(marker_path)}
    torch.save(state_dict, tmp_path / "state.pt")
    with pytest.raises(kanzoo.KanzooError, match="holds Python objects"):
        kanzoo.import_weights(tmp_path / "state.pt", "chebykan")
    save_pykan_layer(tmp_path, torch.randn(2, 3), 2, [2], f"object: !!python/object/apply:os.mkdir [{marker_path}]\n")
    kanzoo.import_weights(tmp_path / "model", "pykan")
    assert not marker_path.exists()


def test_import_weights_reads_training_checkpoint_and_safetensors(tmp_path):
    x = torch.randn(8, 3)
    tensors, y = create_chebykan_layer(x.double(), 2, degree=3)
    torch.save({"epoch": 3, "model": tensors, "optimizer": {"state": {}}}, tmp_path / "checkpoint.pth")
    save_file(tensors, tmp_path / "weights.safetensors")
    for name in ("checkpoint.pth", "weights.safetensors"):
        check_import(tmp_path / name, "chebykan", x, y, tmp_path)


CHEBYKAN_STATE = {"cheby_coeffs": torch.ones(2, 3, 4)}


@pytest.mark.parametrize(
    ("content", "source", "options", "message"),
    [
        (CHEBYKAN_STATE, "fastkan", {}, "not saved by fastkan. Its keys match chebykan"),
        (CHEBYKAN_STATE, "cheby-kan", {}, "Did you mean 'chebykan'"),
        (CHEBYKAN_STATE, "chebykan", {"wavelet": "dog"}, "Unknown chebykan option 'wavelet'"),
        ({"weight": torch.ones(2)}, "chebykan", {}, "No key ends in cheby_coeffs"),
        (CHEBYKAN_STATE | {"ln1.weight": torch.ones(3)}, "chebykan", {}, "also holds ln1.weight"),
        (
            {f"{index}.cheby_coeffs": torch.ones(2, 3, 4) for index in (0, 1)},
            "chebykan",
            {},
            "3 outputs, but the next takes 2",
        ),
        ({"cheby_coeffs": torch.ones(2, 3)}, "chebykan", {}, "not consistent with a chebykan model"),
        ({"wavelet_weights": torch.ones(2, 2)}, "wav-kan", {}, "pass wavelet="),
        ({"spline_weight": torch.ones(2, 2, 8)}, "efficient-kan", {}, "lacks the tensor grid"),
        ({"act_fun.0.coef": torch.ones(2, 2, 8)}, "pykan", {}, "Cannot read .*_config.yml"),
        ([1, 2], "chebykan", {}, "holds 0 state dicts"),
    ],
)
def test_import_weights_rejects_invalid_file(tmp_path, content, source, options, message):
    torch.save(content, tmp_path / "state.pt")
    with pytest.raises(kanzoo.KanzooError, match=message):
        kanzoo.import_weights(tmp_path / "state.pt", source, **options)
