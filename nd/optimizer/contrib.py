"""Where MXNet keeps GroupAdaGrad."""

from nd.optimizer import GroupAdaGrad

__all__ = ["GroupAdaGrad"]
