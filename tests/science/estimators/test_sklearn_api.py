import io

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import load_digits, make_friedman1
from sklearn.utils.estimator_checks import parametrize_with_checks

import kanzoo
from kanzoo.data.tables.cells import RawTable
from kanzoo.data.tables.source import TableSource
from kanzoo.science.estimators import ensemble
from kanzoo.science.estimators.predictor import TablePredictor


def compute_rmse(actual, expected):
    return np.sqrt(np.mean((actual - expected) ** 2))


@parametrize_with_checks([kanzoo.KANRegressor(1, members=1), kanzoo.KANClassifier(2, members=1)])
def test_estimators_pass_sklearn_checks(estimator, check):
    check(estimator)


def test_regressor_learns_interactions_only_with_hidden_layer():
    x, y = make_friedman1(400, 5, noise=0.5, random_state=0)
    test_x, test_y = make_friedman1(400, 5, noise=0, random_state=1)
    rng_state = torch.get_rng_state()
    assert compute_rmse(kanzoo.KANRegressor(hidden=4, members=2).fit(x, y).predict(test_x), test_y) < 0.4
    assert compute_rmse(kanzoo.KANRegressor(hidden=0, members=2).fit(x, y).predict(test_x), test_y) > 1
    assert torch.equal(rng_state, torch.get_rng_state())


@pytest.mark.parametrize("solver", ["least_squares", "backfitting"])
def test_additive_regressor_recovers_components_of_each_target(solver):
    x, noise = np.random.default_rng(0).uniform(-1, 1, (2, 600, 3))
    expected = np.column_stack([np.sin(5 * x[:, 0]) + x[:, 1], 100 * x[:, 0] ** 2])
    model = kanzoo.KANRegressor(0, solver=solver).fit(x, expected + noise[:, :2] * [0.3, 15])
    assert compute_rmse(model.predict(x) / [1, 50], expected / [1, 50]) < 0.035
    (values, sine_effect), _, (_, irrelevant_effect) = model.predictor_.compute_effects(pd.DataFrame(x))
    assert np.std(sine_effect[:, 0] - np.sin(5 * values)) < 0.05
    assert np.std(irrelevant_effect[:, 0]) < 0.02


@pytest.mark.parametrize("options", [{"hidden": 0}, {"hidden": 0, "solver": "backfitting"}, {"hidden": 2}], ids=str)
def test_classifier_recovers_true_probabilities(options):
    generator = np.random.default_rng(0)
    x = generator.uniform(-1, 1, (1000, 2))
    logits = np.column_stack([2 * np.sin(3 * x[:, 0]), 3 * x[:, 1] ** 2, x[:, 0]])
    probabilities = torch.tensor(logits).softmax(1).numpy()
    class_indices = (generator.uniform(size=(1000, 1)) > probabilities.cumsum(1)).sum(1)
    model = kanzoo.KANClassifier(members=1, **options).fit(x, np.array(["a", "b", "c"])[class_indices])
    assert compute_rmse(model.predict_proba(x), probabilities) < 0.06


def test_regressor_denoises_smooth_signal_with_cosines_and_steps_with_wavelets():
    x = np.linspace(0, 1, 1024)[:, None]
    noise = 0.3 * np.random.default_rng(0).normal(size=1024)
    signals = {"smooth": np.cos(12 * x[:, 0]), "steps": np.where(np.sin(20 * x[:, 0] ** 2) > 0, 2.0, 0.0)}
    errors = {
        (name, basis): compute_rmse(kanzoo.KANRegressor(0, basis=basis).fit(x, signal + noise).predict(x), signal)
        for name, signal in signals.items()
        for basis in ("cosine", "wavelet")
    }
    assert errors["smooth", "cosine"] < min(0.05, errors["smooth", "wavelet"])
    assert errors["steps", "wavelet"] < min(0.15, errors["steps", "cosine"])


def test_regressor_fits_and_reloads_with_text_dates_and_missing_values(tmp_path):
    generator = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "price ($)": generator.lognormal(0, 2, 300),
            "$kind{$": generator.choice(["red", "=cmd", None], 300),
            "day": pd.date_range("2020-01-01", periods=300),
            "id": [f"row {index}" for index in range(300)],
            "incomplete": np.where(generator.uniform(size=300) < 0.3, np.nan, 1.0),
        }
    )
    y = np.log(table["price ($)"]) + 2 * (table["$kind{$"] == "red") + np.arange(300) / 100 + table.incomplete.isna()
    model = kanzoo.KANRegressor(0).fit(table, y.rename("E"))
    assert compute_rmse(model.predict(table), y) < 0.05
    model.plot_effects(table).savefig(io.BytesIO())
    model.save_pretrained(tmp_path / "model")
    predictor = TablePredictor.load(tmp_path / "model")
    reloaded_predictions = predictor.predict_table(predictor.parse_features(RawTable(table), TableSource()))
    np.testing.assert_allclose(reloaded_predictions["predicted E"], model.predict(table))
    with pytest.raises(ValueError, match="feature names"):
        model.predict(table.iloc[:, ::-1])


def test_regressor_applies_one_schema_to_text_columns():
    index = np.arange(90)
    days = pd.Timestamp("2023-01-01") + pd.to_timedelta(index * 7 % 90, "D")
    frame = pd.DataFrame(
        {"power": (index / 8).astype(str), "group": pd.Categorical(2 + index % 2), "day": days.strftime("%d/%m/%Y")}
    )
    frame.loc[7, "power"] = "?"
    model = kanzoo.KANRegressor(0).fit(frame, index / 8 + 5 * (index % 2) + days.day_of_year / 10)
    new_frame = pd.DataFrame({"power": [4.0, 6.0], "group": [2.0, 3.0], "day": ["01/02/2023", "02/01/2023"]})
    assert model.predict(new_frame) == pytest.approx([4 + 3.2, 6 + 5 + 0.2], abs=0.02)


def test_regressor_refits_output_layer_on_rows_beyond_member_limit(monkeypatch):
    monkeypatch.setattr(ensemble, "MAX_MEMBER_ROW_COUNT", 100)
    generator = np.random.default_rng(0)
    x = generator.uniform(-1, 1, (20_000, 1))
    model = kanzoo.KANRegressor(2, members=2).fit(x, x[:, 0] ** 2 + 0.5 * generator.normal(size=len(x)))
    assert compute_rmse(model.predict(x), x[:, 0] ** 2) < 0.025


def test_classifier_fits_wide_table_with_adam():
    x, y = load_digits(return_X_y=True, n_class=3)
    assert kanzoo.KANClassifier(members=1).fit(x[::2], y[::2]).score(x[1::2], y[1::2]) > 0.95


def test_regressor_matches_categories_case_insensitively_unless_ambiguous():
    features = pd.DataFrame({"kind": ["Köln", "Oslo", "mb", "Mb"] * 10})
    model = kanzoo.KANRegressor(hidden=0).fit(features, np.tile([1.0, 5, 10, 20], 10))

    def predict_categories(*values):
        return model.predict(pd.DataFrame({"kind": values})).tolist()

    assert predict_categories("KÖLN", "Ko\u0308ln", "oslo") == predict_categories("Köln", "Köln", "Oslo")
    assert predict_categories("mb", "Mb") == pytest.approx([10, 20], abs=0.5)
    assert predict_categories("MB") == predict_categories("never seen")
