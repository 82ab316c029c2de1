"""The linear and MLP baselines for tabular data. They use the KAN's column encoding, so only the model differs."""

from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.compose import TransformedTargetRegressor
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler

from kanzoo.science.estimators.encoding import ColumnEncoder
from kanzoo.science.estimators.predictor import encode_table

_DEFAULT_ROW_COUNT = 1000
# The MLP trains on about this many examples, within the limits on the number of epochs.
_MLP_EXAMPLE_BUDGET = 3e6
_MIN_EPOCHS = 5
_MAX_EPOCHS = 2000
# Early stopping holds out 10% of the rows, so it needs this many rows in total and in each class.
_MIN_EARLY_STOPPING_ROW_COUNT = 300
_MIN_EARLY_STOPPING_CLASS_SIZE = 10


class TableEncoder(TransformerMixin, BaseEstimator):
    """A scikit-learn transformer that applies a `ColumnEncoder` to each column."""

    def __init__(self, allow_asinh: bool) -> None:
        self.allow_asinh = allow_asinh

    def fit(self, table: pd.DataFrame, y: ArrayLike | None = None) -> Self:
        self.columns_ = [ColumnEncoder.fit(str(name), column, self.allow_asinh) for name, column in table.items()]
        return self

    def transform(self, table: pd.DataFrame) -> np.ndarray:
        return encode_table(self.columns_, table).numpy()


def create_baselines(classify: bool, target: pd.Series | None = None) -> dict[str, Pipeline]:
    """Return a linear model and an MLP with two hidden layers of 64 units, both unfitted.

    The training `target` determines the MLP's epoch count and whether it stops early on 10% of the rows. Without it,
    1,000 rows are assumed.
    """
    row_count = _DEFAULT_ROW_COUNT if target is None else len(target)
    max_epochs = int(np.clip(_MLP_EXAMPLE_BUDGET / row_count, _MIN_EPOCHS, _MAX_EPOCHS))
    has_rare_class = classify and target is not None and target.value_counts().min() < _MIN_EARLY_STOPPING_CLASS_SIZE
    mlp_class = MLPClassifier if classify else MLPRegressor
    mlp = mlp_class(
        hidden_layer_sizes=(64, 64),
        learning_rate_init=3e-3,
        random_state=0,
        early_stopping=row_count >= _MIN_EARLY_STOPPING_ROW_COUNT and not has_rare_class,
        n_iter_no_change=max_epochs // 10 + 2,
        max_iter=max_epochs,
        tol=1e-5,
    )
    if classify:
        linear_model = LogisticRegression(max_iter=500)
    else:
        linear_model = RidgeCV(np.logspace(-4, 4, 9))
        mlp = TransformedTargetRegressor(mlp, transformer=StandardScaler())
    return {
        "linear": make_pipeline(TableEncoder(allow_asinh=False), StandardScaler(), linear_model),
        "MLP": make_pipeline(TableEncoder(allow_asinh=True), StandardScaler(), mlp),
    }
