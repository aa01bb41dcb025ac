"""An optimizer for slow links, whose ranks share Adam updates in place of gradients."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
import torch.distributed as dist

import gradwire
from gradwire.torch import _replicas, _state
from gradwire.torch._process_group import current_stream, transport_of
from gradwire.torch._state_file import require_version

__all__ = ["UpdateSharingAdam"]

_STATE_VERSION = 2  # It covers the second moments, the groups, and what the residuals stand for.


def _local_update(
    gradient: torch.Tensor,
    second_moment: torch.Tensor,
    step: torch.Tensor,
    beta2: float = 0.95,
    eps: float = 1e-8,
) -> torch.Tensor:
    """Advances `second_moment` in place, and returns Adam's update with beta1 = 0, before the learning rate.

    `step` is a float tensor on the same device that counts from 1, so a CUDA graph can hold the call.
    """
    second_moment.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
    return gradient / (second_moment / (1 - beta2**step)).sqrt_().add_(eps)


def _residuals_in(state_dict: dict[str, Any]) -> object:
    inner = [state["gradwire"] for state in state_dict.get("state", {}).values() if "gradwire" in state]
    if "gradwire" in state_dict:
        version, residuals = state_dict.get("gradwire_version"), state_dict["gradwire"]
    elif inner:
        residuals = dict(inner[0])
        version = int(residuals.pop("version", 0))
    else:
        raise ValueError("this is not the state of an UpdateSharingAdam: it has no entry 'gradwire'")
    require_version("the state of the UpdateSharingAdam", version, _STATE_VERSION)
    return residuals


class UpdateSharingAdam(torch.optim.Optimizer):  # type: ignore[misc]
    """AdamW for budgets under 0.5 bit. It replaces DistributedDataParallel: do not wrap the model.

    Each rank runs Adam without momentum on its own gradient, and the ranks average those updates. What a
    message leaves out waits in a residual that shrinks by `decay` a step, and that acts as the momentum. Set
    `lr` to about twice dense AdamW's.

    The learning rate and the weight decay are applied after sharing. Residuals are thus free of them, and a
    schedule acts at once, also on what was held back. If ranks differ in them, all use the mean.

    A missing gradient counts as zero. If any rank has inf or NaN, all skip the step. Construction, `step` and
    `load_state_dict` are collective; construction gives all ranks the first rank's parameters.
    `sharer_options` are those of `gradwire.Sharer`, but the exchange is `gather` by default: at such budgets
    the second rounding of `sharded` costs quality.
    """

    # A GradScaler then calls `step` even after an overflow, which the other ranks must hear of.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 2e-3,
        *,
        beta2: float = 0.95,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        bits: float = 0.125,
        decay: float = 0.99,
        group: dist.ProcessGroup | None = None,
        **sharer_options: Any,
    ) -> None:
        for option in sorted({"loss_scale", "rollback"} & sharer_options.keys()):
            raise TypeError(f"UpdateSharingAdam sets {option} itself, and works with a GradScaler as it is")
        self._is_built = False
        super().__init__(params, {"lr": lr, "beta2": beta2, "eps": eps, "weight_decay": weight_decay})
        self._is_built = True
        self._group = _replicas.group_or_world(group)
        everything = {f"parameter {index}": p for index, p in enumerate(self._parameters())}
        self._device = _replicas.common_device(everything)
        trained = {name: p for name, p in everything.items() if p.requires_grad}
        if not trained:
            raise ValueError("no parameter requires a gradient")

        self._updates = {p: self._zeros(p.shape) for p in trained.values()}
        # Each group's learning rate and weight decay. Tensors this small travel as float32.
        self._rates = [self._zeros((2,)) for _ in self.param_groups]
        tensors = [
            gradwire.TensorSpec(_state.key_of(name, p.shape), p.numel(), shape=p.shape)
            for name, p in trained.items()
        ]
        tensors += [gradwire.TensorSpec(f"rates {index}", 2) for index in range(len(self._rates))]
        options = {"bits": bits, "decay": decay, "rounding": "toward-zero", "exchange": "gather"}
        options |= sharer_options
        self._sharer = _replicas.make_sharer(
            transport_of(self._group, self._device), tensors, rollback=True, **options
        )
        _replicas.copy_from_first_rank(everything.values(), self._group, self._device)
        self._has_compared_gradients = False
        # torch.distributed.checkpoint loads only what a state_dict has, and fills an empty one by a step.
        self._start_state()

    def __getstate__(self) -> NoReturn:
        raise TypeError("an UpdateSharingAdam cannot be copied or pickled: use its state_dict")

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self._is_built:
            raise RuntimeError("UpdateSharingAdam takes all of its parameter groups at construction")
        settings = {**self.defaults, **param_group}
        if "betas" in settings:
            raise ValueError("UpdateSharingAdam has no beta1; give beta2 in place of betas")
        for name, is_valid, expected in [
            ("lr", settings["lr"] >= 0, "at least 0"),
            ("beta2", 0 <= settings["beta2"] < 1, "from 0 to under 1"),
            ("eps", settings["eps"] > 0, "above 0"),
            ("weight_decay", settings["weight_decay"] >= 0, "at least 0"),
        ]:
            if not is_valid:
                raise ValueError(f"{name} must be {expected}, not {settings[name]}")
        super().add_param_group(param_group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """On CUDA only the first call waits for the GPU."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            self._check_gradients()
            moments = self._propose()
            stream = current_stream(self._device)
            self._sharer.average([*self._updates.values(), *self._rates], stream=stream)
            self._apply(moments)
        return loss

    def stats(self) -> gradwire.SharerStats:
        return self._sharer.stats(stream=current_stream(self._device))

    def state_dict(self) -> dict[str, Any]:
        """This rank's second moments and residuals. They differ on every rank, so each is under a rank's key.

        The residuals are also in the first parameter's state, since get_optimizer_state_dict keeps no entry
        beside "state" and "param_groups".
        """
        key, residuals = _state.rank_key(self._sharer), _state.state_of(self._sharer)
        usual = super().state_dict()
        states = {
            index: {name: {key: state[name]} for name in ("step", "exp_avg_sq")}
            for index, state in usual["state"].items()
            if state
        }
        # torch.distributed.checkpoint loads only tensors in place under a key that is a number.
        states[min(states)]["gradwire"] = {"version": torch.tensor(_STATE_VERSION), **residuals}
        return {**usual, "state": states, "gradwire": residuals, "gradwire_version": _STATE_VERSION}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """For another number of ranks, merge the "gradwire" entries of all old ranks into any one's state."""
        with _state.failing_together(self._sharer):
            residuals = _residuals_in(state_dict)
            sizes = [len(group["params"]) for group in self.param_groups]
            saved_sizes = [len(group["params"]) for group in state_dict.get("param_groups", [])]
            if saved_sizes != sizes:
                raise ValueError(f"the saved groups have {saved_sizes} parameters, not {sizes}")
            moments = self._moments_in(state_dict)
        _state.restore(self._sharer, residuals)
        super().load_state_dict({**state_dict, "state": {}})  # It would round the moments to bfloat16.
        self._start_state()
        for parameter, saved in moments.items():
            for name, value in saved.items():
                self.state[parameter][name].copy_(value)

    def _moments_in(self, state_dict: dict[str, Any]) -> dict[torch.Tensor, dict[str, torch.Tensor]]:
        # torch.distributed.checkpoint turns the numbers of parameters into texts.
        states = {str(key): state for key, state in state_dict.get("state", {}).items()}
        keys = (str(key) for group in state_dict["param_groups"] for key in group["params"])
        return {
            parameter: {name: self._own(states[key][name]) for name in ("step", "exp_avg_sq")}
            for key, parameter in zip(keys, self._parameters(), strict=True)
            if states.get(key) and parameter in self._updates
        }

    def _own(self, saved: torch.Tensor | dict[str, torch.Tensor]) -> torch.Tensor:
        """This rank's value. A rank that is new takes another's. Version 1 has no keys."""
        if isinstance(saved, torch.Tensor):
            return saved
        keys = sorted(_state.keys_for(self._sharer, saved))
        return saved.get(_state.rank_key(self._sharer), saved[keys[self._sharer.rank % len(keys)]])

    def _parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def _start_state(self) -> None:
        for parameter in self._updates:
            self.state[parameter] = {"step": self._zeros(()), "exp_avg_sq": self._zeros(parameter.shape)}
        # Of a flattened state, set_optimizer_state_dict passes on only the names that it finds here.
        self.state[next(iter(self._updates))]["gradwire"] = self._zeros((0,))

    def _zeros(self, shape: tuple[int, ...]) -> torch.Tensor:
        return torch.zeros(shape, dtype=torch.float32, device=self._device)

    def _check_gradients(self) -> None:
        for index, parameter in enumerate(self._parameters()):
            if parameter.requires_grad != (parameter in self._updates):
                raise RuntimeError(f"parameter {index} was frozen or unfrozen; make a new optimizer")
        if self._has_compared_gradients:
            return
        self._has_compared_gradients = True
        own = self._zeros((1,))
        for parameter in self._updates:
            own += self._gradient(parameter).abs().sum()
        sums = [self._zeros((1,)) for _ in range(self._group.size())]
        dist.all_gather(sums, own, self._group)
        if len(sums) > 1 and 0 < own.item() < float("inf") and all(torch.equal(own, other) for other in sums):
            warnings.warn(
                "all ranks have the same gradient: either they read the same data, or the model is wrapped "
                "in DistributedDataParallel, which sends whole gradients before UpdateSharingAdam sees them",
                stacklevel=4,
            )

    def _gradient(self, parameter: torch.Tensor) -> torch.Tensor:
        if parameter.grad is None:
            return self._zeros(parameter.shape)
        gradient = parameter.grad.to_dense().float()
        scale = getattr(self, "grad_scale", None)
        return gradient if scale is None else gradient / scale

    def _propose(self) -> dict[torch.Tensor, torch.Tensor]:
        """Fills in what this rank shares, and returns the second moments that a finite step would leave."""
        moments = {}
        for group, rates in zip(self.param_groups, self._rates, strict=True):
            rates[0].fill_(group["lr"])
            rates[1].fill_(group["weight_decay"])
            for parameter in filter(self._updates.__contains__, group["params"]):
                state = self.state[parameter]
                moment = moments[parameter] = state["exp_avg_sq"].clone()
                gradient = self._gradient(parameter)
                update = _local_update(gradient, moment, state["step"] + 1, group["beta2"], group["eps"])
                # A finite gradient whose square overflows would give updates of zero for ever.
                self._updates[parameter].copy_(update).masked_fill_(moment.isinf(), torch.nan)
        overflows = getattr(self, "found_inf", None)
        if isinstance(overflows, torch.Tensor):
            self._rates[0].masked_fill_(overflows > 0, torch.nan)
        return moments

    def _apply(self, moments: dict[torch.Tensor, torch.Tensor]) -> None:
        # After a step that was not finite every result is NaN, and the Sharer has rolled itself back.
        is_finite = self._rates[0][0].isfinite()
        for group, rates in zip(self.param_groups, self._rates, strict=True):
            lr, weight_decay = rates.nan_to_num(0)
            for parameter in filter(self._updates.__contains__, group["params"]):
                update = self._updates[parameter].nan_to_num_(0).addcmul_(parameter, weight_decay)
                parameter.sub_(update.mul_(lr))
                state = self.state[parameter]
                torch.where(is_finite, moments[parameter], state["exp_avg_sq"], out=state["exp_avg_sq"])
                state["step"] += is_finite
