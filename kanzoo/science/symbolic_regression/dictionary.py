"""Thousands of small expressions and their values on the samples, from which candidates are built."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from kanzoo.science.symbolic_regression.atoms import Atom, generate_monomials, generate_polynomials
from kanzoo.science.symbolic_regression.expression import POWER, Array, Expression, Inputs, Term, create_term
from kanzoo.science.symbolic_regression.feature_table import FeatureTable
from kanzoo.science.symbolic_regression.function_families import (
    FAMILIES,
    IDENTITY_FAMILY,
    SINE_SWEEP_FAMILIES,
    FunctionFamily,
)

_MAX_MONOMIALS = 3000
_MAX_POLYNOMIALS = 400
# Only this many of the monomials are also arguments of functions.
_MAX_ARGUMENT_MONOMIALS = 700
# For each function that takes a prefactor, over all inputs.
_MAX_PREFACTOR_ENTRIES = 400
_MAX_TABLE_ENTRIES = 20_000
# A small table can be searched for pairs of entries.
_MAX_SMALL_TABLE_ENTRIES = 1500
# Growth rates of `exp`, per half of an input's range.
_EXP_RATES = (-3.0, -1.0, -0.3, 0.3, 1.0, 3.0)
# The frequency sweep, in radians over an input's range.
_MIN_SWEEP_ANGLE, _MAX_SWEEP_ANGLE, _SWEEP_ANGLE_STEP = 2, 60, 0.75


class _Entry(NamedTuple):
    """`prefactor * family(multiplier * atom)`. The prefactor is a monomial, or 1 if its exponents are 0.0."""

    family: FunctionFamily
    atom_index: int
    multiplier: float
    prefactor_exponents: Array | float = 0.0


class _EntryBlock(NamedTuple):
    """The entries of one family for several atoms, each with its own multiplier."""

    family: FunctionFamily
    atom_indices: Array
    multipliers: Array


class Dictionary:
    """Small expressions, called entries, and tables in which one matrix product scores them all against a residual.

    Attributes:
        values: Each entry's values, `(entries, rows)`.
        term_table: The entries' values, to find a term to add to a sum.
        factor_table: The entries' centered log magnitudes, to find a factor of a product.
        small_term_table: The simplest entries of `term_table`.
        small_factor_table: The simplest entries of `factor_table`.
        constant_sign_factor_table: As `factor_table`, for entries that do not change sign and so take any power.
    """

    def __init__(self, inputs: Inputs) -> None:
        self.inputs = inputs
        monomials = list(itertools.islice(generate_monomials(inputs.is_positive), _MAX_MONOMIALS))
        polynomials = list(itertools.islice(generate_polynomials(inputs.is_positive), _MAX_POLYNOMIALS))
        # The first atoms are the inputs themselves, so an input's index is also its atom index.
        self._atoms: list[Atom] = [[(1.0, exponents)] for exponents in monomials] + polynomials
        atom_values = np.array([self._evaluate_atom(atom) for atom in self._atoms])

        self._entries: list[_Entry] = []
        value_blocks = []
        blocks = _create_family_blocks(atom_values, len(monomials)) + _create_sweep_blocks(inputs)
        for family, atom_indices, multipliers in blocks:
            self._entries += [_Entry(family, *pair) for pair in zip(atom_indices, multipliers, strict=True)]
            value_blocks.append(family.evaluate(atom_values[atom_indices] * multipliers[:, None]))

        # Entries with a prefactor, such as x y cos(z).
        first_prefactor_index = len(self._entries)
        prefactors = monomials[: _MAX_PREFACTOR_ENTRIES // inputs.input_count]
        prefactor_values = inputs.evaluate_monomials(np.array(prefactors).T).T
        for name, input_index in itertools.product(("sin(u)", "cos(u)", "log(u)"), range(inputs.input_count)):
            family = FAMILIES[name]
            self._entries += [_Entry(family, input_index, 1.0, exponents) for exponents in prefactors]
            value_blocks.append(family.evaluate(atom_values[input_index]) * prefactor_values)

        self.values = np.concatenate(value_blocks)
        self._has_constant_sign = (self.values.min(1) > 0) | (self.values.max(1) < 0)
        self._create_tables(len(monomials), first_prefactor_index)

    def _evaluate_atom(self, atom: Atom) -> Array:
        inputs = self.inputs
        return sum(  # type: ignore[return-value]
            coefficient * inputs.compute_monomial_scale(exponents) * inputs.evaluate_monomials(exponents)
            for coefficient, exponents in atom
        )

    def _create_tables(self, monomial_count: int, first_prefactor_index: int) -> None:
        families = [*FAMILIES.values(), *SINE_SWEEP_FAMILIES]
        index_by_family = {family: index for index, family in enumerate(families)}
        family_indices = np.array([index_by_family[entry.family] for entry in self._entries])

        def create_table(features: Array, entry_indices: Array) -> FeatureTable:
            return FeatureTable(features[entry_indices], entry_indices, family_indices[entry_indices])

        degrees = [sum(np.abs(exponents).sum() for _, exponents in atom) for atom in self._atoms]
        complexities = [_compute_entry_complexity(entry, degrees[entry.atom_index]) for entry in self._entries]
        term_indices = np.argsort(complexities, kind="stable")
        self.term_table = create_table(self.values, term_indices[:_MAX_TABLE_ENTRIES])
        self.small_term_table = create_table(self.values, term_indices[:_MAX_SMALL_TABLE_ENTRIES])

        # A term's exponents already represent any monomial factor. So the plain monomials, which are the first entries,
        # and the entries with a prefactor, which are the last, add nothing as factors.
        factor_indices = term_indices[(term_indices >= monomial_count) & (term_indices < first_prefactor_index)]
        constant_sign_indices = factor_indices[self._has_constant_sign[factor_indices]]
        log_magnitudes = np.log(np.abs(self.values))
        log_magnitudes -= log_magnitudes.mean(1, keepdims=True)
        self.factor_table = create_table(log_magnitudes, factor_indices[:_MAX_TABLE_ENTRIES])
        self.small_factor_table = create_table(log_magnitudes, factor_indices[:_MAX_SMALL_TABLE_ENTRIES])
        self.constant_sign_factor_table = create_table(log_magnitudes, constant_sign_indices[:_MAX_TABLE_ENTRIES])

    def create_constant(self, value: float, is_free: bool = True) -> Term:
        return create_term(value, np.zeros(self.inputs.input_count), is_free)

    def build_term(self, entry_index: int, coefficient: float = 1.0) -> Term:
        """Return a new term whose values are `coefficient * values[entry_index]`."""
        entry = self._entries[entry_index]
        argument = [
            create_term(entry.multiplier * (weight * self.inputs.compute_monomial_scale(exponents)), exponents)
            for weight, exponents in self._atoms[entry.atom_index]
        ]
        term = entry.family.build_term(argument)
        term.parameters[0] *= coefficient
        term.exponents[:] += entry.prefactor_exponents
        return term

    def multiply_by_entry(self, term: Term, entry_index: int, power: float) -> None:
        """Multiply `term` in place by a power of an entry, up to a constant factor.

        The power is rounded to a nonzero integer and fixed if the entry cannot be made positive on all rows.
        """
        entry_term = self.build_term(entry_index)
        is_negative = self.values[entry_index, 0] < 0
        for (name, argument), entry_power in zip(entry_term.factors, entry_term.powers, strict=True):
            if name == "exp":
                _scale_expression(argument, power)
                term.add_factor(name, argument)
            elif not self._has_constant_sign[entry_index] or (is_negative and name != POWER):
                term.add_factor(name, argument, round(power * entry_power) or math.copysign(1, power))
            else:
                if is_negative:
                    _scale_expression(argument, -1)
                term.add_factor(name, argument, power * entry_power, is_free=True)


def _create_family_blocks(atom_values: Array, monomial_count: int) -> list[_EntryBlock]:
    """Return a block for each multiplier of each family in `FAMILIES`."""
    atom_count = len(atom_values)
    atom_scales = np.median(np.abs(atom_values), axis=1)
    argument_indices = np.r_[: min(monomial_count, _MAX_ARGUMENT_MONOMIALS), monomial_count:atom_count]
    blocks = []
    for family in FAMILIES.values():
        atom_indices = np.arange(atom_count) if family is IDENTITY_FAMILY else argument_indices
        for multiplier in family.relative_multipliers:
            blocks.append(_EntryBlock(family, atom_indices, multiplier / atom_scales[atom_indices]))
        for multiplier in family.absolute_multipliers:
            blocks.append(_EntryBlock(family, atom_indices, np.full(len(atom_indices), multiplier)))
    return blocks


def _create_sweep_blocks(inputs: Inputs) -> list[_EntryBlock]:
    """Return blocks of single inputs: `exp` at several rates, and `sin` at each frequency that the rows resolve."""
    atom_indices = np.arange(inputs.input_count)
    ranges = np.ptp(inputs.x, axis=0)
    blocks = [_EntryBlock(FAMILIES["exp(u)"], atom_indices, 2 * rate / ranges) for rate in _EXP_RATES]
    angles = np.arange(_MIN_SWEEP_ANGLE, min(_MAX_SWEEP_ANGLE, len(inputs.x) / 2), _SWEEP_ANGLE_STEP)
    for family in SINE_SWEEP_FAMILIES:
        blocks += [_EntryBlock(family, atom_indices, angle / ranges) for angle in angles]
    return blocks


def _compute_entry_complexity(entry: _Entry, atom_degree: float) -> float:
    """Return the sort key of the tables. Plain atoms are the most frequent terms, then functions of `+-1 * atom`."""
    if entry.family is IDENTITY_FAMILY:
        return atom_degree - 1.5
    complexity = atom_degree
    if not entry.family.is_common:
        complexity += 1
    if abs(entry.multiplier) != 1:
        complexity += 1.5
    if isinstance(entry.prefactor_exponents, np.ndarray):
        complexity += np.abs(entry.prefactor_exponents).sum()
    return complexity


def _scale_expression(expression: Expression, multiplier: float) -> None:
    for term in expression:
        term.parameters[0] *= multiplier
