"""Every op as a PyTorch op: `torch_ops.NAME` registers `torch.ops.opreg.NAME` and returns it.

>>> torch_ops.smooth_l1(torch.tensor([0.5, 3.0]), scalar=1.0)
tensor([0.1250, 2.5000])
"""

from opreg.core.packages import import_extra as _import_extra

# Before the modules that need PyTorch, so that its absence is explained.
_import_extra("torch", "torch")

from nd.torch_ops.caffe2 import LearningRate  # noqa: E402
from nd.torch_ops.library import TorchNamespace as _TorchNamespace  # noqa: E402

__all__ = ["LearningRate"]

_namespace = _TorchNamespace(__name__)
__getattr__, __dir__ = _namespace.find, _namespace.names
