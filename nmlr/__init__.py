"""Learning rates set from held-out loss, as optax transformations."""

from nmlr._controller import Controller, control
from nmlr._helpers import apply_gradients, batched
from nmlr._info import Info, best_model_state, best_params, info, model_state
from nmlr._plot import plot
from nmlr._rule import CUT, KEEP, REVERT, Rule
from nmlr.rules.auto import auto
from nmlr.rules.newbob import newbob
from nmlr.rules.nonmonotone import nonmonotone
from nmlr.rules.plateau import plateau

__all__ = [
    "CUT",
    "KEEP",
    "REVERT",
    "Controller",
    "Info",
    "Rule",
    "apply_gradients",
    "auto",
    "batched",
    "best_model_state",
    "best_params",
    "control",
    "info",
    "model_state",
    "newbob",
    "nonmonotone",
    "plateau",
    "plot",
]
