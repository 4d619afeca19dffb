"""The classes of the drop-in.

Libraries that find optimizers by walking torch.optim's subclasses refuse to meet a name twice, and
pass over the classes of a private module.
"""

import torch

from nd.optim.classes import declared_classes
from nd.optim.pytorch.adapter import FusedOptimizer

_THEIRS = {name: getattr(torch.optim, name) for name in torch.optim.__all__}
DECLARED = declared_classes(FusedOptimizer, __name__, _THEIRS)
globals().update(DECLARED)
