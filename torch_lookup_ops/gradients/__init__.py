"""Gradients that store only the rows that were looked up."""

from . import handlers as handlers
