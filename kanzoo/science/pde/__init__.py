"""Physics-informed KANs: define a differential equation as a `Problem`, and pass it to `solve`."""

from kanzoo.science.pde.examples import EXAMPLES
from kanzoo.science.pde.problem import Condition, Load, Problem, d
from kanzoo.science.pde.solver import errors, plot_solution, solve

__all__ = ["EXAMPLES", "Condition", "Load", "Problem", "d", "errors", "plot_solution", "solve"]
