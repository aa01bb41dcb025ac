"""A checkpoint's folder to which each rank adds its file by itself, as frameworks save.

A framework may save on one rank, or on a signal that ranks get at different times, so a collective save could
hang. The files are those of `Sharer.save`, with a random number of 0 in their names.
"""

import contextlib
import os
import re
import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist

import gradwire
from gradwire.torch import Handle

_NAME = re.compile(r"sharer-(\d+)-([0-9a-f]{16})-rank(\d+)of(\d+)\.(gwc|pending)")
_FILE_IN_HEADER = struct.Struct("<16xQQII")


class _File(NamedTuple):
    generation: int
    random: int
    rank: int
    ranks: int

    @property
    def save(self) -> tuple[int, int, int]:
        """What the files of one save have in common."""
        return self.generation, self.random, self.ranks

    @property
    def name(self) -> str:
        return f"sharer-{self.generation:06d}-{self.random:016x}-rank{self.rank}of{self.ranks}.gwc"


class IncompleteError(Exception):
    """The folder does not have the state of every rank. The text completes a sentence about it."""


def _files_in(folder: Path) -> dict[Path, _File]:
    paths = folder.iterdir() if folder.exists() else ()
    matches = filter(None, (_NAME.fullmatch(path.name) for path in paths))
    return {folder / m[0]: _File(int(m[1]), int(m[2], 16), int(m[3]), int(m[4])) for m in matches}


def save(handle: Handle, folder: Path) -> None:
    """Local. Writes this rank's file, and removes those of the save whose weights are being replaced."""
    (state,) = handle.state_dict().values()
    file = _File(*_FILE_IN_HEADER.unpack_from(state.numpy()))
    folder.mkdir(parents=True, exist_ok=True)
    partial = folder / f".rank{file.rank}.partial"
    with partial.open("wb") as output:
        output.write(state.numpy())
        output.flush()
        os.fsync(output.fileno())
    partial.replace(folder / file.name)
    for path, other in _files_in(folder).items():
        if other.save != file.save:
            path.unlink(missing_ok=True)


def load(handle: Handle, group: dist.ProcessGroup, folder: Path) -> None:
    """Collective. Each file needs only one rank that sees it. All ranks raise IncompleteError alike."""
    seen: list[set[_File]] = [set() for _ in range(group.size())]
    dist.all_gather_object(seen, set(_files_in(folder).values()), group)
    files = set().union(*seen)
    if files and all(file.random for file in files) and handle.load(folder):  # Sharer.save wrote them.
        return
    saves: dict[tuple[int, int, int], list[_File]] = {}
    for file in sorted(file for file in files if not file.random):
        saves.setdefault(file.save, []).append(file)
    if not saves:
        raise IncompleteError("holds no state of gradwire's")
    whole = [save for save in saves.values() if len(save) == save[0].ranks]
    if not whole:
        newest = saves[max(saves)]
        raise IncompleteError(
            f"holds gradwire's state of only {len(newest)} of {newest[0].ranks} ranks, since not all of them "
            "saved it at the same step, as when only the main process does"
        )
    _restore(handle, folder, [file for file in whole[-1] if _reader_of(file, seen) == group.rank()])


def _reader_of(file: _File, seen: list[set[_File]]) -> int:
    """The file's owner if it can, and else the next rank that sees it."""
    ranks = ((file.rank + distance) % len(seen) for distance in range(len(seen)))
    return next(rank for rank in ranks if file in seen[rank])


def _restore(handle: Handle, folder: Path, files: list[_File]) -> None:
    """Collective. Unlike `Handle.load` it takes no lock, so several jobs may start from one checkpoint."""
    try:
        states = {f"rank{file.rank}": np.fromfile(folder / file.name, np.uint8) for file in files}
    except OSError:
        with contextlib.suppress(gradwire.Error):  # An empty state makes the peers fail too.
            handle.load_state_dict({"rank0": torch.empty(0, dtype=torch.uint8)})
        raise
    try:
        handle.load_state_dict({key: torch.from_numpy(state) for key, state in states.items()})
    except gradwire.Error as error:
        raise gradwire.Error(f"cannot resume from '{folder}': {error}", error.code) from error
