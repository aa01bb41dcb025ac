"""What goes into checkpoints. Later versions must read all of it, the names of tensors included.

A state_dict maps a rank's key to its checkpoint file, as a uint8 tensor. The file has a version, which the
Sharer checks. Whatever stores more around it has a version of its own, for `require_version`. It is all plain
data, which `torch.load` takes with `weights_only`.

torch.distributed.checkpoint keeps one value for each key, so no two ranks of a job have the same. The key is
"rank3" in the group that begins with the job's rank 0, and "rank3_of_group8" in one that begins with rank 8.
"""

import contextlib
import re
from collections.abc import Iterable, Iterator, Mapping

import torch

import gradwire
from gradwire.torch._process_group import current_stream
from gradwire.torch._replicas import GroupSharer
from gradwire.torch._room import Room
from gradwire.torch._state_file import Bytes, header_of

_RANK_KEY = re.compile(r"rank\d+(_of_group\d+)?")


def key_of(name: str, shape: torch.Size) -> str:
    """A tensor's name in a Sharer. With the shape in it, a checkpoint of a transposed weight is refused."""
    return f"{name}[{'x'.join(map(str, shape))}]"


def rank_key(sharer: gradwire.Sharer) -> str:
    first = sharer.first_rank if isinstance(sharer, GroupSharer) else 0
    return f"rank{sharer.rank}_of_group{first}" if first else f"rank{sharer.rank}"


def keys_for(sharer: gradwire.Sharer, keys: Iterable[str]) -> list[str]:
    """The saved keys that concern this Sharer: all if they are of one group, and else those of its own."""
    groups: dict[str, list[str]] = {}
    for key in keys:
        groups.setdefault(key.partition("_")[2], []).append(key)
    if len(groups) <= 1:
        return next(iter(groups.values()), [])
    own = rank_key(sharer)
    if (found := groups.get(own.partition("_")[2])) is None:
        raise ValueError(f"the states are of {len(groups)} groups of ranks, and none is the group of {own}")
    return found


def file_of(sharer: gradwire.Sharer) -> torch.Tensor:
    return torch.frombuffer(bytearray(sharer.state(stream=_stream_of(sharer))), dtype=torch.uint8)


def state_of(sharer: gradwire.Sharer) -> dict[str, torch.Tensor]:
    """The key names the rank, so that the states of several ranks can be merged."""
    return {rank_key(sharer): file_of(sharer).as_subclass(Room)}


def restore(sharer: gradwire.Sharer, state_dict: object) -> gradwire.Resumed:
    """Collective. Takes what state_of gave, or a list of such."""
    with failing_together(sharer):
        entries = _entries_of(state_dict)
        wanted = set(keys_for(sharer, (key for key, _ in entries)))
        states = [file_in(state).tobytes() for key, state in entries if key in wanted]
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


def file_in(state: torch.Tensor) -> Bytes:
    """A Room may have been filled with a shorter file."""
    data: Bytes = state.cpu().numpy()
    if isinstance(state, Room) and (header := header_of(data)):
        return data[: header.file_bytes]
    return data


def _stream_of(sharer: gradwire.Sharer) -> int:
    return current_stream(torch.device(sharer.device))


def _entries_of(state_dict: object) -> list[tuple[str, torch.Tensor]]:
    entries = []
    for each in state_dict if isinstance(state_dict, list | tuple) else [state_dict]:
        if not isinstance(each, Mapping):
            raise ValueError(f"expected a state_dict or a list of them, not a {type(each).__name__}")
        for key, state in each.items():
            is_state = isinstance(state, torch.Tensor) and state.dtype == torch.uint8
            if not (is_state and _RANK_KEY.fullmatch(str(key))):
                raise ValueError(f"the entry {key!r} is not from a state_dict of gradwire's")
            entries.append((key, state))
    return entries
