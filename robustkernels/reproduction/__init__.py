"""The tables and figures of the two source papers, measured again. See docs/papers.md."""

from robustkernels.reproduction.budgets import BUDGETS, Budget
from robustkernels.reproduction.catalogue import EXPERIMENTS
from robustkernels.reproduction.lab import Lab

__all__ = ["BUDGETS", "EXPERIMENTS", "Budget", "Lab"]
