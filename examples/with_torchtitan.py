"""torchtitan's trainer, with compressed gradients between its replicas.

It stands in for `-m torchtitan.train`, and takes the same arguments. Your recipe, such as one for its Llama,
needs a `data_parallel_replicate_degree` of the number of nodes.

torchrun --nproc-per-node 8 examples/with_torchtitan.py --module my_recipes --config llama3_8b
"""

import torch
from torchtitan.config import ConfigLoader
from torchtitan.observability.logging import init_logger

import gradwire.torch


def main() -> gradwire.torch.Handle:
    init_logger()
    config = ConfigLoader().load()
    config.training.disable_cuda_graphs = True
    trainer = config.build()

    (model,) = trainer.engine.model_parts
    handle = gradwire.torch.attach(model, bits=1.0)
    if config.checkpointer is not None:
        trainer.engine.checkpointer.states["gradwire"] = handle

    try:
        trainer.train()
    finally:
        trainer.close()
    return handle


if __name__ == "__main__":
    stats = main().stats()
    if torch.distributed.get_rank() == 0:
        print(f"sent {stats.bytes_sent} bytes in place of {stats.dense_bytes}")
    torch.distributed.destroy_process_group()
