"""gradwire for PyTorch: `handle = gradwire.torch.attach(ddp_model)` compresses a model's gradients."""

from gradwire.torch._ddp.handle import Handle, attach
from gradwire.torch.averager import Averager
from gradwire.torch.optim import UpdateSharingAdam

__all__ = ["Averager", "Handle", "UpdateSharingAdam", "attach"]
