"""What goes into checkpoints. Later versions must read all of it, the names of tensors included.

A state_dict maps "rank3" to that rank's checkpoint file, as a uint8 tensor. The file has a version, which the
Sharer checks. Whatever stores more around it has a version of its own, for `require_version`. It is all plain
data, which `torch.load` takes with `weights_only`.
"""

import contextlib
import re
from collections.abc import Iterator, Mapping

import torch

import gradwire
from gradwire.torch._process_group import current_stream


def key_of(name: str, shape: torch.Size) -> str:
    """A tensor's name in a Sharer. With the shape in it, a checkpoint of a transposed weight is refused."""
    return f"{name}[{'x'.join(map(str, shape))}]"


def state_of(sharer: gradwire.Sharer) -> dict[str, torch.Tensor]:
    """The key names the rank, so that the states of several ranks can be merged."""
    state = bytearray(sharer.state(stream=_stream_of(sharer)))
    return {f"rank{sharer.rank}": torch.frombuffer(state, dtype=torch.uint8)}


def restore(sharer: gradwire.Sharer, state_dict: object) -> gradwire.Resumed:
    """Collective. Takes what state_of gave, or a list of such."""
    with failing_together(sharer):
        states = _states_in(state_dict)
    return sharer.restore(states, stream=_stream_of(sharer))


@contextlib.contextmanager
def failing_together(sharer: gradwire.Sharer) -> Iterator[None]:
    """Around checks that precede `restore`. The peers are in it by now, and an empty state fails them too."""
    try:
        yield
    except Exception:
        with contextlib.suppress(gradwire.Error):
            sharer.restore([b""], stream=_stream_of(sharer))
        raise


def require_version(what: str, found: object, known: int) -> None:
    """With the words and the code that a checkpoint file of another version gets."""
    if found != known:
        raise gradwire.Error(
            f"{what} has format version {found!r}, but this build reads version {known}",
            gradwire.ErrorCode.BAD_MESSAGE,
        )


def _stream_of(sharer: gradwire.Sharer) -> int:
    return current_stream(torch.device(sharer.device))


def _states_in(state_dict: object) -> list[bytes]:
    states = []
    for each in state_dict if isinstance(state_dict, list | tuple) else [state_dict]:
        if not isinstance(each, Mapping):
            raise ValueError(f"expected a state_dict or a list of them, not a {type(each).__name__}")
        for key, state in each.items():
            is_state = isinstance(state, torch.Tensor) and state.dtype == torch.uint8
            if not (is_state and re.fullmatch(r"rank\d+", str(key))):
                raise ValueError(f"the entry {key!r} is not from a state_dict of gradwire's")
            states.append(state.cpu().numpy().tobytes())
    return states
