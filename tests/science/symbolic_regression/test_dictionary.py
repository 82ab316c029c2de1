import numpy as np

from kanzoo.science.symbolic_regression.constant_fit import Samples
from kanzoo.science.symbolic_regression.dictionary import Dictionary
from kanzoo.science.symbolic_regression.expression import evaluate_expression, list_terms
from kanzoo.science.symbolic_regression.mutations import unfreeze_exponents


def test_build_term_matches_entry_values_and_finite_differences():
    generator = np.random.default_rng(0)
    samples = Samples.from_arrays(generator.uniform([1, 0.1, -1], [2, 0.5, 1], (40, 3)), generator.normal(size=40))
    with np.errstate(all="ignore"):
        dictionary = Dictionary(samples.inputs)
    magnitudes = np.abs(dictionary.values)
    well_scaled_indices = np.flatnonzero(((magnitudes < 20) & (magnitudes > 1e-9)).all(1))
    step = 1e-9
    for entry_index in generator.choice(well_scaled_indices, 150):
        expression = unfreeze_exponents([dictionary.build_term(entry_index, 2.0)], samples.inputs)
        values = evaluate_expression(expression, samples.inputs)
        np.testing.assert_allclose(values, 2 * dictionary.values[entry_index], rtol=1e-8, atol=1e-10)

        residuals = samples.compute_residuals(expression)
        jacobian = samples.compute_jacobian(expression)
        for term in list_terms(expression):
            term.parameters[term.is_free] += step
        finite_differences = (samples.compute_residuals(expression) - residuals) / step
        # A finite difference is inaccurate on rows with large derivatives.
        is_accurate = np.abs(jacobian).sum(0) < 1e4
        np.testing.assert_allclose(finite_differences[is_accurate], jacobian.sum(0)[is_accurate], rtol=1e-2, atol=1e-3)
