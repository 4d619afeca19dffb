"""Where MXNet keeps the ops whose names start with an underscore."""

from sym.op import __getattr__ as __getattr__
