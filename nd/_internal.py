"""Where MXNet keeps the ops whose names start with an underscore."""

from nd.op import __getattr__ as __getattr__
