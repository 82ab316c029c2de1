"""The scikit-learn estimators `KANRegressor` and `KANClassifier`."""

import math
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from numpy.typing import ArrayLike
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, check_array, check_consistent_length, check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from kanzoo.bases import create_basis
from kanzoo.data.scaling import compute_scales
from kanzoo.data.tables.cells import RawTable
from kanzoo.data.tables.schema import Schema, parse_table
from kanzoo.data.tables.source import TableSource
from kanzoo.errors import KanzooError, check_choice, check_int
from kanzoo.files import write_directory_atomically
from kanzoo.layers.stack import LayerSpec
from kanzoo.models.kan import KAN, KANConfig
from kanzoo.science.estimators.additive import fit_by_backfitting, fit_penalized_least_squares
from kanzoo.science.estimators.encoding import ColumnEncoder
from kanzoo.science.estimators.ensemble import fit_ensemble
from kanzoo.science.estimators.predictor import ClassLabel, TablePredictor, encode_table
from kanzoo.science.fitting import MAX_LM_PARAMETER_COUNT
from kanzoo.science.layer_types import get_linear_edges

MAX_INPUTS = 5000
MAX_OUTPUTS = 200
SOLVERS = {"least_squares": fit_penalized_least_squares, "backfitting": fit_by_backfitting}
_MAX_HIDDEN_SIZE = 1024
_MAX_MEMBER_COUNT = 1024
# Orthogonal series get inputs without an asinh transform and, in an additive model, no linear term.
_SERIES_BASES = ("cosine", "wavelet")
_INPUT_GRID_RANGE = -1, 1
_HIDDEN_GRID_RANGE = -2.5, 2.5


class _KANEstimator(BaseEstimator):
    """The base class of `KANRegressor` and `KANClassifier`, which document the parameters."""

    def __init__(
        self,
        hidden: int = 6,
        *,
        members: int | None = None,
        basis: str = "bspline",
        basis_options: dict[str, Any] | None = None,
        solver: str = "auto",
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.hidden = hidden
        self.members = members
        self.basis = basis
        self.basis_options = basis_options
        self.solver = solver
        self.random_state = random_state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.string = True
        return tags

    @property
    def model_(self) -> KAN:
        """The fitted `KAN`. Its inputs are the encoded columns."""
        return self.predictor_.model

    def plot_effects(self, X: ArrayLike) -> Figure:
        """Plot the partial dependence on each feature. For an additive model these are its edge functions.

        Args:
            X: The features: an array or data frame of shape `(rows, features)`. The effects are averaged over
                up to 100 of its rows.

        Returns:
            The matplotlib figure, with a panel for each of the (at most 16) features with the largest effects.
        """
        features = self._parse_features(X)
        return self.predictor_.plot_effects(features)

    def save_pretrained(self, folder: str | Path) -> None:
        """Save the fitted model and its column encodings in the format that `kanzoo predict` reads.

        Args:
            folder: The output directory. It must not exist yet.
        """
        check_is_fitted(self)
        if Path(folder).exists():
            raise KanzooError(f"{folder} already exists and will not be overwritten: choose a new directory.")
        with write_directory_atomically(Path(folder)) as temporary_directory:
            self.predictor_.save(temporary_directory)

    def _read_table(self, X: ArrayLike, reset: bool) -> RawTable:
        """Validate `X`. With `reset`, record its feature names and count; otherwise compare them with the record."""
        if not reset:
            check_is_fitted(self)
        if not isinstance(X, pd.DataFrame) or 0 in X.shape:
            dtype = object if isinstance(X, list) and np.asarray(X).dtype.kind == "U" else None
            frame = pd.DataFrame(validate_data(self, X, reset=reset, dtype=dtype, ensure_all_finite=False), copy=False)
        else:
            frame = validate_data(self, X, reset=reset, skip_check_array=True)
        names = getattr(self, "feature_names_in_", [f"x{index + 1}" for index in range(frame.shape[1])])
        return RawTable(frame.set_axis(names, axis=1))

    def _parse_features(self, X: ArrayLike) -> pd.DataFrame:
        table = self._read_table(X, reset=False)
        return self.predictor_.parse_features(table, TableSource())

    def _compute_outputs(self, X: ArrayLike) -> np.ndarray:
        features = self._parse_features(X)
        return self.predictor_.compute_outputs(features)

    def _fit_predictor(
        self,
        raw_table: RawTable,
        y: np.ndarray,
        output_count: int,
        target_names: list[str],
        *,
        means: list[float] | None = None,
        scales: list[float] | None = None,
        classes: list[ClassLabel] | None = None,
    ) -> None:
        """Set `predictor_`. `y` holds standardized targets, `(rows, targets)`, or class indices, `(rows,)`."""
        check_int("The number of columns", raw_table.cells.shape[1], 1, MAX_INPUTS)
        table, schema = parse_table(raw_table, Schema())
        check_int("hidden", self.hidden, 0, _MAX_HIDDEN_SIZE)
        member_count = int(np.clip(len(table) // 64, 2, 12)) if self.members is None else self.members
        check_int("members", member_count, 1, _MAX_MEMBER_COUNT)
        check_choice("solver", self.solver, ("auto", *SOLVERS))
        check_int("The number of targets or classes", output_count, 1, MAX_OUTPUTS)
        check_consistent_length(table, y)
        if self.hidden and self.solver != "auto":
            raise KanzooError(f"solver={self.solver!r} is only for additive models: set hidden=0.")
        allow_asinh = self.basis not in _SERIES_BASES
        encoders = [ColumnEncoder.fit(name, column, allow_asinh) for name, column in table.items()]
        input_count = sum(len(encoder.get_input_names()) for encoder in encoders)
        check_int("The number of inputs after one-hot encoding", input_count, 0, MAX_INPUTS)
        inputs, targets = encode_table(encoders, table), torch.tensor(y)

        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(int(check_random_state(self.random_state).randint(2**31)))
            if self.hidden:
                build_model = partial(self._build_model, inputs, output_count)
                model = fit_ensemble(build_model, inputs, targets, self.hidden, member_count)
            else:
                model = self._build_model(inputs, output_count, hidden_size=0)
                solver = self.solver
                if solver == "auto":
                    solver = "least_squares" if model.num_parameters() <= MAX_LM_PARAMETER_COUNT else "backfitting"
                SOLVERS[solver](get_linear_edges(model)[0], inputs, targets)
        self.predictor_ = TablePredictor(model, encoders, schema, len(table), target_names, means, scales, classes)

    def _build_model(self, x: torch.Tensor, output_count: int, hidden_size: int) -> KAN:
        input_options = self._select_basis_options(x, _INPUT_GRID_RANGE)
        specs = [LayerSpec(x.shape[1], hidden_size or output_count, basis=self.basis, options=input_options)]
        if hidden_size:
            hidden_options = self._select_basis_options(x, _HIDDEN_GRID_RANGE)
            specs.append(LayerSpec(hidden_size, output_count, basis=self.basis, options=hidden_options))
        return KAN(KANConfig.from_specs(specs)).double()

    def _select_basis_options(self, x: torch.Tensor, grid_range: tuple[float, float]) -> dict[str, Any]:
        """Return the defaults that the basis supports for the inputs `x`, overridden by `basis_options`."""
        supported_options = create_basis(self.basis).get_options()
        defaults: dict[str, Any] = {"grid_range": grid_range, "base": "identity", "grid_size": 5}
        if not self.hidden:
            # An additive model is cheap enough for a large basis. The penalty determines its effective size.
            is_univariate = x.shape[1] == 1
            defaults["grid_size"] = int(np.clip(len(x) // 4, 4, 64 if is_univariate else 16))
            if self.basis in _SERIES_BASES:
                defaults |= {"base": None, "wavelet": "haar"}
            defaults["levels"] = int(np.clip(math.log2(len(x)) - 1, 1, 9 if is_univariate else 4))
            if "grid_size" not in supported_options:
                defaults["degree"] = 10
        supported_defaults = {name: value for name, value in defaults.items() if name in supported_options}
        return supported_defaults | (self.basis_options or {})


def _get_target_names(y: ArrayLike, target_count: int) -> list[str]:
    """Return the names of a data frame's columns or of a series, or else `y`, or `y1`, `y2` and so on."""
    names = getattr(y, "columns", [getattr(y, "name", None)])
    if names[0] is not None:
        return [str(name) for name in names]
    return ["y"] if target_count == 1 else [f"y{index + 1}" for index in range(target_count)]


def _require_target(y: ArrayLike | None) -> None:
    if y is None:
        raise KanzooError("This estimator requires y to be passed, but the target y is None.")


class KANRegressor(RegressorMixin, _KANEstimator):
    """A scikit-learn regressor for one or several targets. The smoothing is selected by the marginal likelihood.

    Args:
        hidden: The number of hidden nodes in each ensemble member. With 0 the model is a generalized additive model.
        members: The number of small KANs that are fitted from different initializations and averaged into one KAN. By
            default there is one per 64 rows, at least 2 and at most 12. It has no effect if `hidden` is 0.
        basis: The basis of every layer.
        basis_options: The options of that basis. They override defaults that are chosen from the size of the table.
        solver: For `hidden=0`, `"least_squares"` (penalized, on all inputs jointly), `"backfitting"` or `"auto"`,
            which selects backfitting above 3,000 parameters. With hidden nodes it must be `"auto"`.
        random_state: The seed or `numpy.random.RandomState` for the initial weights and the row subsets.
    """

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Fit the model.

        Args:
            X: The features: an array or data frame of shape `(rows, features)`. It may contain text, dates and
                missing values.
            y: The targets, of shape `(rows,)` or `(rows, targets)`.

        Returns:
            This estimator.
        """
        _require_target(y)
        table = self._read_table(X, reset=True)
        targets = check_array(y, ensure_2d=False, dtype=float, input_name="y")
        self._target_shape = targets.shape[1:]
        targets = targets.reshape(len(targets), -1)
        target_count = targets.shape[1]
        means, scales = targets.mean(0), compute_scales(targets)
        self._fit_predictor(
            table,
            (targets - means) / scales,
            target_count,
            _get_target_names(y, target_count),
            means=means.tolist(),
            scales=scales.tolist(),
        )
        return self

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Predict the targets. Numeric features are clipped to their training range.

        Args:
            X: The features: an array or data frame of shape `(rows, features)`.

        Returns:
            The predictions, of shape `(rows,)` or `(rows, targets)`, as `y` was in `fit`.
        """
        return self._compute_outputs(X).reshape(-1, *self._target_shape)


class KANClassifier(ClassifierMixin, _KANEstimator):
    """A scikit-learn classifier for two or more classes. The smoothing is selected by the marginal likelihood.

    Args:
        hidden: The number of hidden nodes in each ensemble member. With 0 the model is a generalized additive model.
        members: The number of small KANs that are fitted from different initializations and averaged into one KAN. By
            default there is one per 64 rows, at least 2 and at most 12. It has no effect if `hidden` is 0.
        basis: The basis of every layer.
        basis_options: The options of that basis. They override defaults that are chosen from the size of the table.
        solver: For `hidden=0`, `"least_squares"` (penalized, on all inputs jointly), `"backfitting"` or `"auto"`,
            which selects backfitting above 3,000 parameters. With hidden nodes it must be `"auto"`.
        random_state: The seed or `numpy.random.RandomState` for the initial weights and the row subsets.
    """

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Fit the model.

        Args:
            X: The features: an array or data frame of shape `(rows, features)`. It may contain text, dates and
                missing values.
            y: The class labels, of shape `(rows,)`.

        Returns:
            This estimator.
        """
        _require_target(y)
        table = self._read_table(X, reset=True)
        labels = column_or_1d(check_array(y, ensure_2d=False, dtype=None, input_name="y"), warn=True)
        check_classification_targets(labels)
        self.classes_, class_indices = np.unique(labels, return_inverse=True)
        class_count = len(self.classes_)
        if class_count < 2:
            raise KanzooError("The target has only one class, but classification requires at least two.")
        # Binary classification has one output, the log-odds of the second class.
        output_count = 1 if class_count == 2 else class_count
        self._fit_predictor(table, class_indices, output_count, _get_target_names(y, 1), classes=self.classes_.tolist())
        return self

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """Predict the class probabilities.

        Args:
            X: The features: an array or data frame of shape `(rows, features)`.

        Returns:
            The probabilities, of shape `(rows, classes)`, in the order of `classes_`.
        """
        return softmax(self._compute_outputs(X), axis=1)

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Predict the most probable class.

        Args:
            X: The features: an array or data frame of shape `(rows, features)`.

        Returns:
            The class labels, of shape `(rows,)`.
        """
        class_indices = self._compute_outputs(X).argmax(1)
        return self.classes_[class_indices]
