"""The ways in which a model can use FSDP2. Each subclass of Setting is a case of test_fsdp.py."""

import torch
from ddp_rig import noise
from fsdp_rig import mesh_of
from small_model import inputs, network
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint


class Setting:
    """A way to use FSDP. This one has unequal shards, an empty one and a frozen parameter."""

    is_there = True
    options = {}  # noqa: RUF012
    epsilon = torch.finfo(torch.float32).eps
    steps_a_pass = 1

    def __init__(self, rank):
        self.rank = rank
        torch.manual_seed(0)
        self.model = model = torch.nn.Module()
        model.body, model.head = network(), torch.nn.Linear(4, 1)
        model.forward = self.forward
        model.to(rank.device).body[0].bias.requires_grad_(False)
        self.shard()

    def shard(self):
        for module in (self.model.body[2], self.model.head, self.model):
            fully_shard(module, mesh=mesh_of(self.rank), **self.options)

    def modules(self):
        return [module for module in self.model.modules() if isinstance(module, FSDPModule)]

    def forward(self, batch, step):
        return self.model.head(self.model.body(batch))

    def backward(self, step):
        self.model(inputs(self.rank, step), step).float().square().mean().backward()

    def gradients(self, step):
        self.model.zero_grad()
        self.backward(step)
        return {name: each.grad for name, each in self.model.named_parameters()}


class Sums(Setting):
    is_there = hasattr(FSDPModule, "set_force_sum_reduction_for_comms")

    def backward(self, step):
        """The factor changes after attach. gloo cannot multiply within a reduction."""
        for module in self.modules():
            module.set_force_sum_reduction_for_comms(self.rank.device == "cpu" or step == 0)
        if step > 0:
            self.model.body[2].set_gradient_divide_factor([None, 1.0, 3.0][step])
        super().backward(step)


class FactorOfTheShards(Setting):
    """The reduce-scatter averages, and the all-reduce sums."""

    is_there = hasattr(FSDPModule, "set_gradient_divide_factor")

    def backward(self, step):
        self.model.set_gradient_divide_factor(2.0)
        super().backward(step)


class BFloat16(Setting):
    options = {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.bfloat16)}  # noqa: RUF012
    epsilon = torch.finfo(torch.bfloat16).eps


class Float16(Setting):
    options = {"mp_policy": MixedPrecisionPolicy(reduce_dtype=torch.float16)}  # noqa: RUF012
    epsilon = torch.finfo(torch.float16).eps


class OnlyParamDtype(Setting):
    options = {"mp_policy": MixedPrecisionPolicy(torch.bfloat16)}  # noqa: RUF012
    epsilon = torch.finfo(torch.bfloat16 if torch.__version__ < "2.15" else torch.float32).eps


class GradDtype(Setting):
    is_there = torch.__version__ >= "2.16"
    epsilon = torch.finfo(torch.bfloat16).eps

    def shard(self):
        self.model.body[4].weight.grad_dtype = torch.bfloat16
        super().shard()


class WithoutGradientSync(Setting):
    switch = "set_requires_gradient_sync"

    def backward(self, step):
        for part in range(3):
            getattr(self.model, self.switch)(part == 2)
            super().backward(10 * step + part)


class WithoutAllReduce(WithoutGradientSync):
    switch = "set_requires_all_reduce"


class Unused(Setting):
    """First a whole unit, and then two parameters of another."""

    def forward(self, batch, step):
        hidden = self.model.body[:4](batch)
        return self.model.body[4](hidden) if step == 0 else self.model.head(hidden[:, :4])


class FrozenAndUnfrozenLater(Setting):
    def backward(self, step):
        self.model.body[0].bias.requires_grad_(True)
        self.model.body[4].weight.requires_grad_(False)
        super().backward(step)


class Checkpointed(Setting):
    reenters = False

    def forward(self, batch, step):
        hidden = checkpoint(self.model.body[2:4], self.model.body[:2](batch), use_reentrant=self.reenters)
        return checkpoint(self.model.head, self.model.body[4](hidden), use_reentrant=self.reenters)


class CheckpointedReentrantly(Checkpointed):
    is_there = torch.__version__ >= "2.8"
    reenters = True


class ReducedTwice(CheckpointedReentrantly):
    steps_a_pass = 2

    def forward(self, batch, step):
        def layer(hidden):
            state = self.model.body[2]._get_fsdp_state()
            state._training_state = type(state._training_state).IDLE  # Or FSDP would skip the second one.
            return self.model.body[2:4](hidden)

        hidden = self.model.body[:2](batch)
        for _ in range(2):
            hidden = checkpoint(layer, hidden, use_reentrant=True)
        return self.model.head(self.model.body[4](hidden))


class TiedAfterSharding(Setting):
    """As by Transformers' from_pretrained. FSDP then reduces each use of the weight by itself."""

    def units(self):
        return [self.model]

    def shard(self):
        self.model.first, self.model.last = (torch.nn.Linear(64, 64).to(self.rank.device) for _ in range(2))
        for module in self.units():
            fully_shard(module, mesh=mesh_of(self.rank))
        self.model.last.weight = self.model.first.weight

    def forward(self, batch, step):
        return self.model.last(self.model.first(batch))


class TiedAcrossUnits(TiedAfterSharding):
    steps_a_pass = 2

    def units(self):
        return [self.model.last, self.model]


class InAPipeline(Setting):
    """Its one stage reduces after the backward passes of its micro-batches."""

    is_there = torch.__version__ >= "2.13"

    def shard(self):
        from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

        self.model.forward = lambda batch: self.forward(batch, 0)
        super().shard()
        alone = mesh_of(self.rank, (self.rank.size, 1)).get_group("shard")
        stage = PipelineStage(self.model, 0, 1, torch.device(self.rank.device), group=alone)
        self.schedule = ScheduleGPipe(stage, 2, torch.nn.functional.mse_loss)

    def backward(self, step):
        batch = inputs(self.rank, step)
        self.schedule.step(batch, target=batch[:, :1])


class Compiled(Setting):
    def shard(self):
        self.model.body[2].compile(backend="aot_eager")
        super().shard()
        self.compiled = torch.compile(self.model, backend="aot_eager")

    def backward(self, step):
        self.compiled(inputs(self.rank, step), 0).square().mean().backward()


class FinalizedByHand(Setting):
    is_there = hasattr(FSDPModule, "set_manual_backward_finalization")
    steps_a_pass = 2

    def backward(self, step):
        self.model.set_manual_backward_finalization(True)
        super().backward(step)
        self.model.finalize_backward()


class ShardedByColumns(Setting):
    options = {  # noqa: RUF012
        "shard_placement_fn": lambda each: Shard(1) if each.ndim == 2 and each.shape[1] % 2 == 0 else None
    }


class TensorParallel(Setting):
    """The last dimension of the mesh splits two layers, and has a copy of each other parameter."""

    def shard(self):
        mesh = mesh_of(self.rank, (self.rank.size // 2, 1, 2), ("replicate", "shard", "tensor"))
        body = self.model.body
        body[2], body[4] = (torch.nn.Linear(*each).to(self.rank.device) for each in [(255, 256), (256, 4)])
        parallelize_module(body, mesh["tensor"], {"2": ColwiseParallel(), "4": RowwiseParallel()})
        for module in (body[2], self.model):
            fully_shard(module, mesh=mesh["replicate", "shard"])

    def backward(self, step):
        batch = noise((16, 64), step, self.rank.index // 2).to(self.rank.device)
        self.model(batch, step).square().mean().backward()


class Experts(Setting):
    """One module has parameters on two meshes, as torchtitan's expert layers have."""

    is_there = torch.__version__ >= "2.13"

    def shard(self):
        from torch.distributed.fsdp._fully_shard._fsdp_common import ShardPlacementResult
        from torch.distributed.fsdp._fully_shard._fsdp_init import _get_mesh_info

        mesh = mesh_of(self.rank, (self.rank.size // 2, 1, 2), ("replicate", "shard", "expert"))
        self.model.body[2] = expert = torch.nn.Linear(255, 510, bias=False).to(self.rank.device)
        parallelize_module(expert, mesh["expert"], ColwiseParallel())
        placed = ShardPlacementResult(Shard(0), _get_mesh_info(mesh["replicate", "shard"]))
        weight = expert.weight
        fully_shard(
            self.model,
            mesh=mesh_of(self.rank),
            shard_placement_fn=lambda each: placed if each is weight else None,
        )


def subclasses(kind):
    return [kind, *(each for child in kind.__subclasses__() for each in subclasses(child))]
