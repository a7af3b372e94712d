"""This worker's models, by name and version."""

from tensortap.models.api import get, load, loaded, unload
from tensortap.models.registry import DuplicateModelError, Model, UnknownModelError

__all__ = ["DuplicateModelError", "Model", "UnknownModelError", "get", "load", "loaded", "unload"]
