"""Medusa: a head for each depth, all reading the target's final state."""

from foredraft.methods.interface import Method
from foredraft.methods.medusa import formats
from foredraft.methods.medusa.recipe import MedusaRecipe
from foredraft.methods.medusa.saved import SavedMedusa

__all__ = ["METHOD"]

METHOD = Method("medusa", formats.recognizes, SavedMedusa.open, MedusaRecipe)
