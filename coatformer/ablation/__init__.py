"""Variants of a recipe, trained over several seeds and compared."""
