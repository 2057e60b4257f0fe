"""Optimizers for a whole model, which update only the rows of a table that were looked up."""

from .adagrad import Adagrad, RowwiseAdagrad
from .adamw import AdamW
from .sgd import SGD

__all__ = ["SGD", "Adagrad", "AdamW", "RowwiseAdagrad"]
