"""Training methods, and the one loop that runs them. See docs/training.md."""

from robustkernels.evaluation.accuracy import accuracy
from robustkernels.training.adversaries.adversary import Adversary
from robustkernels.training.adversaries.distributional import Distributional
from robustkernels.training.adversaries.projected import PGD, FastStep
from robustkernels.training.adversaries.scatter import Scatter
from robustkernels.training.averaging import WeightAverage
from robustkernels.training.loop.fit import fit
from robustkernels.training.loop.state import Epoch
from robustkernels.training.loop.training_loop import CatastrophicOverfitting, UselessModel
from robustkernels.training.methods.classification import (
    ADP,
    ADT,
    PGDAT,
    EnsembleDiversity,
    FastAT,
    FeatureScatter,
    Standard,
)
from robustkernels.training.methods.information_bottleneck import InformationBottleneck
from robustkernels.training.methods.losses import CrossEntropy, Diversity
from robustkernels.training.methods.method import METHODS, Method
from robustkernels.training.methods.trades import TRADES
from robustkernels.training.recipes.named import RECIPES, named_recipe
from robustkernels.training.recipes.recipe import Recipe
from robustkernels.training.recipes.train import fit_recipe

__all__ = [
    "ADP",
    "ADT",
    "METHODS",
    "PGD",
    "PGDAT",
    "RECIPES",
    "TRADES",
    "Adversary",
    "CatastrophicOverfitting",
    "CrossEntropy",
    "Distributional",
    "Diversity",
    "EnsembleDiversity",
    "Epoch",
    "FastAT",
    "FastStep",
    "FeatureScatter",
    "InformationBottleneck",
    "Method",
    "Recipe",
    "Scatter",
    "Standard",
    "UselessModel",
    "WeightAverage",
    "accuracy",
    "fit",
    "fit_recipe",
    "named_recipe",
]
