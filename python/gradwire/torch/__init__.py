"""gradwire for PyTorch: `handle = gradwire.torch.attach(model)` compresses a model's gradients."""

from gradwire.torch._attach import attach
from gradwire.torch._handle import Handle
from gradwire.torch.averager import Averager
from gradwire.torch.optim import UpdateSharingAdam

__all__ = ["Averager", "Handle", "UpdateSharingAdam", "attach"]
