import pytest
import torch

from benchmarks import surfaces
from benchmarks.__main__ import SUITES, main

pytestmark = pytest.mark.slow


@pytest.mark.gpu
@pytest.mark.parametrize("suite", SUITES)
def test_suite_prints_a_table_in_quick_mode(suite, tmp_path, capsys, request):
    if suite in ("feynman", "tables"):
        request.getfixturevalue("outside_data")
    main([suite, "--quick", "--plot", str(tmp_path / "plot.png")])
    table = [line for line in capsys.readouterr().out.splitlines() if line.startswith("|")]
    assert len(table) > 2 and len({line.count("|") for line in table}) == 1
    assert (tmp_path / "plot.png").exists() == (suite == "splines")


def test_bivariate_layer_halves_the_error_of_an_equal_size_kan_on_a_nonseparable_function():
    target = next(iter(surfaces.TARGETS.values()))
    errors = []
    for create_model in list(surfaces.MODELS.values())[:2]:
        torch.manual_seed(0)
        assert sum(parameter.numel() for parameter in create_model().parameters()) == pytest.approx(228, rel=0.02)
        errors.append(surfaces.fit_and_compute_rmse(create_model(), target, iterations=300))
    assert errors[0] < errors[1] / 2
