"""Training methods, and the one loop that runs them."""

from robustkernels.training.ensemble_diversity import EnsembleDiversity
from robustkernels.training.information_bottleneck import InformationBottleneck
from robustkernels.training.loop import Epoch, fit
from robustkernels.training.method import Method
from robustkernels.training.metrics import accuracy
from robustkernels.training.standard import Standard

__all__ = [
    "EnsembleDiversity",
    "Epoch",
    "InformationBottleneck",
    "Method",
    "Standard",
    "accuracy",
    "fit",
]
