"""What attach returns."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

import torch

from gradwire import Budget, Health, Resumed, Route, Sharer, SharerStats
from gradwire.torch import _replicas, _state
from gradwire.torch._outcome import Outcome
from gradwire.torch._process_group import current_stream
from gradwire.torch._team import Team


class _Hook(Protocol):
    def finish_last_step(self) -> None: ...


class Handle:
    """A rank's residuals and its statistics. For use between steps. The model keeps the hook alive."""

    def __init__(
        self, sharer: Sharer, hook: _Hook, outcome: Outcome, names: Sequence[str], team: Team
    ) -> None:
        """`names` has the parameter of each of the Sharer's tensors."""
        self._sharer = sharer
        self._hook = hook
        self._outcome = outcome
        self._parameters = dict(zip(names, sharer.tensors, strict=True))
        self._team = team
        self._device = torch.device(sharer.device)

    def applied(self, factor: float | torch.Tensor) -> None:
        """On all ranks alike. Says by which factor the last backward pass's gradients were multiplied before
        use, apart from the scale of attach's `scaler`. It overrides what gradwire observed for that pass.

        0 says that they were discarded, and a negative factor that the next pass adds to them. A tensor on
        the model's device is read there, with no wait for the GPU.
        """
        self._hook.finish_last_step()
        self._outcome.override(factor)

    def set_bits(self, bits: float | str, names: Iterable[str] | None = None) -> None:
        """Collective. Sets the budget of all parameters to a number, "dense" or "auto". Nothing is lost.

        With `names`, only those parameters get it, and keep it until a call for all. It waits for the GPU.
        """
        keys = {name: tensor.name for name, tensor in self._parameters.items()}
        _replicas.set_bits(self._sharer, bits, names, keys, self._settled_stream())

    def budget(self) -> Budget:
        """Local. The bits in force, by the parameters' names."""
        return _replicas.budget_of(self._sharer, self._parameters)

    def state_dict(self) -> dict[str, Any]:
        """Local. This rank's state, which differs from that of every other rank: save all of them.

        The one key names the rank, so that dicts can be merged, and torch.distributed.checkpoint keeps each.
        """
        self._update(for_checkpoint=True)
        return _state.state_of(self._sharer)

    def load_state_dict(self, state_dict: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> Resumed:
        """Collective. Takes one dict or a list of them; between them the ranks need every saved one.

        If one is missing, damaged or of another model, all ranks raise and nothing has changed.
        """
        self._hook.finish_last_step()
        resumed = _state.restore(self._sharer, state_dict)
        self._outcome.resumed()
        return resumed

    def save(self, directory: str | os.PathLike[str], attachment: bytes = b"") -> None:
        """Collective. Writes a file for each rank, and then removes older checkpoints in `directory`."""
        self._update(for_checkpoint=True)
        self._sharer.save(directory, attachment, stream=current_stream(self._device))

    def load(self, directory: str | os.PathLike[str]) -> Resumed | None:
        """Collective. Resumes from the newest checkpoint in `directory`, or gives None if there is none."""
        resumed = self._sharer.load(directory, stream=self._settled_stream())
        if resumed is not None:
            self._outcome.resumed()
        return resumed

    def stats(self) -> SharerStats:
        """Local. This rank's totals since attach, without sparse gradients. It waits for the GPU."""
        return self._sharer.stats(stream=self._settled_stream())

    def health(self) -> Health:
        """Local. By the parameters' names. It waits for the GPU, and needs a shaped route."""
        return _replicas.health_of(self._sharer, self._parameters, self._settled_stream())

    def metrics(self) -> dict[str, float]:
        """Local. The total health and the bytes saved, under names for a logger. It waits for the GPU."""
        stats = self._sharer.stats(stream=self._settled_stream())
        figures = {
            "bytes_saved": float(stats.dense_bytes - stats.bytes_sent),
            "own_type_bytes_saved": float(stats.dense_own_type_bytes - stats.bytes_sent),
        }
        if self.route().shaped:
            figures |= dataclasses.asdict(self.health().total)
        return {f"gradwire/{name}": figure for name, figure in figures.items()}

    def route(self) -> Route:
        """The exchange in use."""
        return self._sharer.route()

    def residual(self, name: str) -> torch.Tensor:
        """Local. A float32 copy, on the CPU, of this rank's residual for a parameter."""
        return self._read(self._sharer.residual, name)

    def dropped(self, name: str) -> torch.Tensor:
        """A copy of the sum of what this rank dropped. It needs track_dropped."""
        return self._read(self._sharer.dropped, name)

    def _state(self) -> torch.Tensor:
        """Local. This rank's checkpoint file."""
        self._update(for_checkpoint=True)
        return _state.file_of(self._sharer)

    def _settled_stream(self) -> int:
        self._hook.finish_last_step()
        return current_stream(self._device)

    def _update(self, *, for_checkpoint: bool) -> None:
        self._hook.finish_last_step()
        self._outcome.update(for_checkpoint=for_checkpoint)

    def _read(self, reader: Callable[..., Any], name: str) -> torch.Tensor:
        if name not in self._parameters:
            raise KeyError(f"gradwire compresses no parameter named {name!r}")
        tensor = self._parameters[name]
        self._update(for_checkpoint=False)
        values = reader(tensor.name, stream=current_stream(self._device))
        return torch.from_numpy(values).reshape(tensor.shape)
