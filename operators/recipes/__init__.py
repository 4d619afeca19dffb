"""What each optimizer is, apart from any front: an update op, its states and a step's scalars.

Each dialect has a module here, with one function per optimizer from its options to a Recipe.
Fronts allocate the states and call the op; none of them holds update arithmetic.
"""

from operators.recipes.recipe import Recipe, Slot

__all__ = ["Recipe", "Slot"]
