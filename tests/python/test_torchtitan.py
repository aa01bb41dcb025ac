"""Runs examples/with_torchtitan.py on torchtitan's smallest Llama."""

import contextlib
import dataclasses
import importlib.util
import json
import runpy
from pathlib import Path
from unittest import mock

import pytest

pytest.importorskip("torch")
if importlib.util.find_spec("torchtitan") is None:
    pytest.skip("could not import torchtitan", allow_module_level=True)

import torch
import torch.nn.functional as F
from frameworks import launched
from fsdp_rig import shards_of
from ranks import RankError
from small_model import all_equal
from torch.distributed.fsdp import FSDPModule

import gradwire.torch

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "with_torchtitan.py"
STEPS = 4


def write_inputs(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = ["<s>", "</s>", *map(str, range(50))]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))
    texts = (" ".join(str((first + step) % 50) for step in range(40)) for first in range(400))
    (folder / "texts.json").write_text("\n".join(json.dumps({"text": text}) for text in texts))


def recipe_for(rank, folder, replicas, resumes):
    from torchtitan.components.checkpointer import CheckpointManager
    from torchtitan.config.parallelism import ParallelismConfig
    from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel

    parallelism = ParallelismConfig(data_parallel_replicate_degree=replicas)
    config = llama3_debugmodel(16, parallelism=parallelism, attn_backend="flex")
    config.model.layers = config.model.layers[:1]
    config.model.local_compile_regions = []
    if rank.device == "cpu":
        config.training.mixed_precision_param = "float32"
    config.hf_assets_path, config.dump_folder = str(folder), str(folder / "run")
    config.training.steps, config.debug.seed = STEPS, 0
    config.training.num_tokens_per_train_step = 8 * config.training.num_tokens_per_microbatch_per_dp_rank
    config.checkpointer = CheckpointManager.Config(interval=2, load_step=2 if resumes else -1)
    packed = config.dataloader.dataset
    files = {"data_files": str(folder / "texts.json"), "cache_dir": str(folder / "cache")}
    source = dataclasses.replace(packed.dataset.source, load_dataset_kwargs=files)
    dataset = dataclasses.replace(packed.dataset, source=source)
    config.dataloader.dataset = dataclasses.replace(packed, dataset=dataset)
    return config


@contextlib.contextmanager
def on_the_cpu():
    """torchtitan trains only on accelerators, so this stands in for what the CPU and gloo lack."""
    import torchtitan.tools.utils as tools

    module = mock.Mock(**{"device_count.return_value": 1, "current_device.return_value": 0})
    module.get_device_name.return_value, module.memory_stats.return_value = "CPU", {}
    module.get_device_properties.return_value.total_memory = 1
    tools.device_type, tools.device_module = "cpu", module
    tools.get_local_device = lambda: torch.device("cpu")

    from torchtitan.models.common.attention import FlexInnerAttention

    def attend(*heads, scale, enable_gqa, **_):
        return F.scaled_dot_product_attention(
            *heads, is_causal=True, scale=scale, enable_gqa=enable_gqa
        ), None

    def divide_afterwards(module, factor, divide=FSDPModule.set_gradient_divide_factor):
        divide(module, factor)
        module.set_force_sum_reduction_for_comms(True)

    with (
        mock.patch.object(FSDPModule, "set_gradient_divide_factor", divide_afterwards),
        mock.patch.object(FlexInnerAttention, "compiled_flex_attn", staticmethod(attend)),
        torch.compiler.set_stance("force_eager"),
    ):
        yield


def train(rank, folder, replicas=2, resumes=False):
    with launched(rank), on_the_cpu() if rank.device == "cpu" else contextlib.nullcontext():
        config = recipe_for(rank, folder, replicas, resumes)
        with (
            mock.patch("socket.gethostname", return_value=f"node{rank.index // 2}"),
            mock.patch("torchtitan.config.ConfigLoader.load", return_value=config),
            mock.patch("gradwire.torch.attach", wraps=gradwire.torch.attach) as attach,
        ):
            handle = runpy.run_path(str(EXAMPLE))["main"]()
    return shards_of(attach.call_args.args[0].parameters()), handle.stats()


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_its_llama_trains_on_few_bytes_and_resumes_exactly(ranks_of, device, tmp_path):
    def run(**options):
        ranks.close()  # torchtitan shards only one model in a process.
        return zip(*ranks.run(train, tmp_path, deadline=400, **options), strict=True)

    ranks = ranks_of(4, device)
    write_inputs(tmp_path)
    weights, stats = run()
    assert 0 < stats[0].bytes_sent < stats[0].dense_bytes / 20
    assert all_equal(weights[0::2]) and all_equal(weights[1::2])
    resumed, later_stats = run(resumes=True)
    assert later_stats[0].steps == stats[0].steps / 2
    assert all(map(torch.equal, weights, resumed))
    with pytest.raises(RankError, match="data_parallel_replicate_degree=2 and data_parallel_shard_degree=2"):
        run(replicas=1)
