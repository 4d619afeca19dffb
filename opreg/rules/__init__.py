"""Family constructors: each fills in the whole record for one kind of op, from a function."""

from opreg.rules.arrays import array_op
from opreg.rules.elementwise import elementwise_op
from opreg.rules.update import update_op

__all__ = ["array_op", "elementwise_op", "update_op"]
