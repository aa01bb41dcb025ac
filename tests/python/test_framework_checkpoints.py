"""The less usual ways in which Accelerate, Transformers and Lightning save, restore and set up again.

Residuals change the next update, so weights that equal those of an unbroken run prove that they came along.
"""

import os
import shutil
import signal
import time
import warnings
from unittest import mock

import pytest

pytest.importorskip("torch")

import torch
import torch.distributed as dist
from fits import SAVED_STEP, STEPS, fit_by_hand, fit_lightning, fit_transformers, lightning_of, trainer_of
from frameworks import launched, require
from small_model import inputs, loss_of, network, weights_of

import gradwire


def in_framework(rank, body, *arguments):
    with launched(rank), warnings.catch_warnings():
        warnings.filterwarnings("error", ".*residuals")
        return body(rank, *arguments)


def runner_for(framework):
    @pytest.fixture
    def run(ranks, tmp_path):
        require(framework)
        return lambda body, *arguments, on=ranks: on.run(in_framework, body, tmp_path, *arguments)

    return run


accelerate, transformers, lightning = map(runner_for, ["accelerate", "transformers", "lightning"])


def assert_unbroken(rank, model, steps=range(STEPS)):
    assert torch.equal(weights_of(model), fit_by_hand(rank, steps))


class Accelerated:
    def __init__(self, rank, accelerator=None, attaches=True):
        from accelerate import Accelerator

        self.rank, self.accelerator = rank, accelerator or Accelerator(cpu=rank.device == "cpu")
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.125)
        self.model, self.optimizer = self.accelerator.prepare(model, optimizer)
        if attaches:
            self.attach()

    def attach(self):
        from gradwire.torch.accelerate import attach

        self.handle = attach(self.accelerator, self.model, bits=0.5)

    def train(self, steps):
        for step in steps:
            self.optimizer.zero_grad()
            self.accelerator.backward(loss_of(self.model, inputs(self.rank, step)))
            self.optimizer.step()

    def save(self, folder=None):
        self.accelerator.save_state(folder)
        dist.barrier()

    def finish(self):
        self.train(range(SAVED_STEP, STEPS))
        assert_unbroken(self.rank, self.model)


def save_on_the_main_process(rank, folder):
    run = Accelerated(rank)
    run.train([0])
    run.save(folder)  # Its files must not pass for those of the next save.
    run.train([1])
    saved = weights_of(run.model)
    if rank.index == 0:
        run.accelerator.save_state(folder)
    run.finish()
    with pytest.warns(UserWarning, match="only 1 of 3 ranks.*only the main process"):
        run.accelerator.load_state(folder)
    assert torch.equal(weights_of(run.model), saved)
    assert not run.handle.residual("2.weight").any()


def test_accelerate_saves_on_the_main_process_alone(accelerate):
    accelerate(save_on_the_main_process)


def load_before_attach(rank, folder):
    run = Accelerated(rank)
    run.train(range(SAVED_STEP))
    run.save(folder)
    resumed = Accelerated(rank, attaches=False)
    resumed.accelerator.load_state(folder)
    resumed.attach()
    resumed.finish()


def test_accelerate_may_load_before_attach(accelerate):
    accelerate(load_before_attach)


def set_up_twice(rank, folder):
    from accelerate import Accelerator
    from accelerate.utils import ProjectConfiguration

    naming = ProjectConfiguration(folder, automatic_checkpoint_naming=True, total_limit=1)
    accelerator = Accelerator(cpu=rank.device == "cpu", project_config=naming)
    failed = Accelerated(rank, accelerator)
    failed.train([7])
    accelerator.free_memory()
    run = Accelerated(rank, accelerator)
    for step in range(SAVED_STEP):
        run.train([step])
        run.save()
    assert [str(path.relative_to(folder)) for path in folder.glob("*/*/gradwire*")] == [
        "checkpoints/checkpoint_1/gradwire"
    ]
    resumed = Accelerated(rank, Accelerator(cpu=rank.device == "cpu", project_config=naming))
    resumed.accelerator.load_state()
    resumed.finish()


def test_accelerate_forgets_a_set_up_that_was_freed(accelerate):
    accelerate(set_up_twice)


def open_other_folders(rank, folder):
    run = Accelerated(rank)
    run.train(range(SAVED_STEP))
    run.save(folder)
    assert Accelerated(rank).handle.load(folder / "gradwire").exact

    own = folder / f"disk{rank.index}"
    shutil.copytree(folder, own, ignore=shutil.ignore_patterns("disk*", ".lock", f"*-rank[!{rank.index}]of*"))
    run.train([9])
    run.accelerator.load_state(own)
    if rank.index == 1:
        next(own.glob("gradwire/*.gwc")).write_bytes(b"")
    with pytest.raises(gradwire.Error, match=r"cannot resume from .*disk"):
        run.accelerator.load_state(own)

    run.handle.save(folder / "gradwire")  # As version 0.1.0 did.
    run.train([9])
    run.accelerator.load_state(folder)
    run.finish()


def test_accelerates_folder_is_the_librarys_and_may_be_spread_over_disks(accelerate):
    accelerate(open_other_folders)


def residual_of_a_checkpoint(rank, folder, saves):
    run = Accelerated(rank)
    if saves:
        run.train([0])
        run.save(folder)
    else:
        run.accelerator.load_state(folder)
    return run.handle.residual("2.weight")


def test_accelerate_keeps_the_mean_residual_with_fewer_ranks(accelerate, ranks, ranks_of):
    saved = torch.stack(accelerate(residual_of_a_checkpoint, True, on=ranks_of(4, ranks.device))).mean(0)
    loaded = torch.stack(accelerate(residual_of_a_checkpoint, False)).mean(0)
    assert (loaded - saved).norm() < 1e-5 * saved.norm()


def attached_trainer(rank, folder, **options):
    from gradwire.torch.transformers import attach

    trainer = trainer_of(rank, folder, **options)
    return trainer, attach(trainer, bits=0.5)


def stop_on_sigterm(rank, folder):
    trainer = trainer_of(rank, folder, enable_jit_checkpoint=True, save_steps=100)
    (manager,) = (
        each.jit_manager for each in trainer.callback_handler.callbacks if hasattr(each, "jit_manager")
    )
    manager.kill_wait = 0

    def signal_in_mid_step(*_):
        if (rank.index, trainer.state.global_step) == (1, SAVED_STEP - 1):
            os.kill(os.getpid(), signal.SIGTERM)
            while not manager.is_checkpoint_requested:
                time.sleep(0.01)

    from gradwire.torch.transformers import attach

    attach(trainer, bits=0.5)
    trainer.model.register_forward_pre_hook(signal_in_mid_step)
    # Every rank still sees the Trainer's marker file, as if they all looked at once.
    exists = os.path.exists
    with mock.patch("os.path.exists", lambda path: str(path).endswith("is-incomplete.txt") or exists(path)):
        trainer.train()
    dist.barrier()
    assert [path.name for path in folder.iterdir()] == [f"checkpoint-{SAVED_STEP}"]
    dist.barrier()
    assert_unbroken(rank, fit_transformers(rank, folder, resumes=True)[0])


def test_the_trainer_saves_all_ranks_at_one_step_when_one_gets_sigterm(transformers):
    transformers(stop_on_sigterm)


def run_out_of_memory(rank, folder, in_backward):
    trainer, _ = attached_trainer(rank, folder, auto_find_batch_size=True)

    def fail_once(*_):
        if trainer.state.global_step == 1:
            hook.remove()
            raise RuntimeError("CUDA out of memory.")

    first = trainer.model.network[0]
    hook = (first.weight.register_hook if in_backward else first.register_forward_pre_hook)(fail_once)
    trainer.train()
    assert_unbroken(rank, trainer.model, [0, *range(STEPS)])


@pytest.mark.parametrize("in_backward", [False, True])
def test_the_trainer_keeps_the_residuals_when_it_retries_with_a_smaller_batch(transformers, in_backward):
    transformers(run_out_of_memory, in_backward)


def go_back_to_the_best(rank, folder):
    options = {"eval_strategy": "steps", "eval_steps": SAVED_STEP, "metric_for_best_model": "step"}
    trainer, _ = attached_trainer(
        rank, folder, load_best_model_at_end=True, greater_is_better=False, save_total_limit=1, **options
    )
    trainer.evaluate = lambda **_: {"eval_step": trainer.state.global_step}
    trainer.train()
    dist.barrier()
    assert len(list(folder.glob("*/gradwire/*.gwc"))) == rank.size
    dist.barrier()
    trainer.args.load_best_model_at_end, trainer.args.output_dir = False, str(folder / "second")
    trainer.train()
    assert_unbroken(rank, trainer.model, [*range(SAVED_STEP), *range(STEPS)])


def test_the_trainers_best_model_comes_back_with_its_residuals(transformers):
    transformers(go_back_to_the_best)


def search_hyperparameters(rank, folder):
    trainer, _ = attached_trainer(rank, folder)
    trainer.model_init = type(trainer.model)
    trainer.call_model_init = lambda trial: trainer.model_init()
    for _ in range(2):
        trainer.train()
        assert_unbroken(rank, trainer.model)


def test_each_model_that_the_trainer_makes_starts_without_residuals(transformers):
    transformers(search_hyperparameters)


def evaluate_first(rank, folder):
    trainer, _ = attached_trainer(rank, folder)
    trainer.evaluate()
    with pytest.raises(TypeError, match=r"skipped DDP because evaluate\(\)"):
        trainer.train()
    trainer, _ = attached_trainer(rank, folder, eval_on_start=True)
    trainer.train()
    assert_unbroken(rank, trainer.model)


def test_the_error_names_an_evaluation_that_made_the_trainer_skip_ddp(transformers):
    transformers(evaluate_first)


def sharing_lightning(rank, *callbacks, **options):
    from gradwire.torch.lightning import SharingCallback

    callbacks = [*callbacks, SharingCallback(bits=0.5)]
    return lightning_of(rank, callbacks, **{"enable_checkpointing": False, **options})


def resume_lightning(rank, checkpoint):
    trainer, model, batches = sharing_lightning(rank, max_epochs=-1, max_steps=STEPS)
    trainer.fit(model, batches, ckpt_path=checkpoint)
    assert_unbroken(rank, model)


def find_the_rate(rank, folder, epoch):
    from lightning.pytorch.callbacks import LearningRateFinder

    class Finder(LearningRateFinder):
        def on_fit_start(self, trainer, module):
            if epoch is None:
                self.lr_find(trainer, module)

        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == epoch and self.optimal_lr is None:
                self.lr_find(trainer, module)

    finder = Finder(num_training_steps=3, update_attr=False)
    trainer, model, batches = sharing_lightning(rank, finder, default_root_dir=folder)
    trainer.fit(model, batches)
    assert_unbroken(rank, model, range(trainer.global_step))
    assert finder.optimal_lr is not None and trainer.global_step > SAVED_STEP


@pytest.mark.parametrize("epoch", [None, 1], ids=["at_the_start", "in_mid_fit"])
def test_lightnings_tuner_leaves_no_trace_in_the_residuals(lightning, epoch):
    lightning(find_the_rate, epoch)


def save_on_an_exception(rank, folder):
    from lightning.pytorch.callbacks import LambdaCallback, OnExceptionCheckpoint

    def fail(trainer, *_):
        if trainer.global_step == SAVED_STEP:
            raise ZeroDivisionError

    saving = OnExceptionCheckpoint(folder, f"step={SAVED_STEP}")
    callbacks = [LambdaCallback(on_train_epoch_start=fail), saving]
    trainer, model, batches = sharing_lightning(
        rank, *callbacks, enable_checkpointing=True, default_root_dir=folder
    )
    with pytest.raises(ZeroDivisionError):
        trainer.fit(model, batches)
    resume_lightning(rank, folder / f"step={SAVED_STEP}.ckpt")


def test_lightnings_checkpoint_on_an_exception_has_the_residuals(lightning):
    lightning(save_on_an_exception)


def save_for_a_requeue(rank, folder):
    from lightning.pytorch.callbacks import LambdaCallback
    from lightning.pytorch.plugins.environments import SLURMEnvironment

    def signal_in_backward(trainer, module, loss):
        if (rank.index, trainer.global_step) == (1, 0):
            loss.register_hook(lambda _: os.kill(os.getpid(), signal.SIGUSR1))

    job = {"JOB_ID": 7, "NTASKS": rank.size, "NTASKS_PER_NODE": 1}
    job |= {"PROCID": rank.index, "NODEID": rank.index, "LOCALID": 0}
    with (
        mock.patch.dict(os.environ, {f"SLURM_{name}": str(value) for name, value in job.items()}),
        mock.patch("lightning.pytorch.trainer.connectors.signal_connector.call", return_value=0) as scontrol,
    ):
        callback = LambdaCallback(on_before_backward=signal_in_backward)
        options = {"plugins": [SLURMEnvironment()], "default_root_dir": folder}
        trainer, model, batches = sharing_lightning(rank, callback, **options)
        trainer.fit(model, batches)
    assert scontrol.call_count == (rank.index == 0)
    assert torch.load(folder / "hpc_ckpt_1.ckpt")["global_step"] == 1
    resume_lightning(rank, folder / "hpc_ckpt_1.ckpt")


def test_lightning_saves_between_two_steps_when_slurms_signal_comes_inside_one(lightning):
    lightning(save_for_a_requeue)


def save_out_of_turn(rank, folder):
    from lightning.pytorch.callbacks import LambdaCallback

    def save_alone(trainer, *_):
        if trainer.global_step != 0:
            return
        if rank.index > 0:
            trainer.strategy.barrier()
            return
        trainer.save_checkpoint(folder / "alone.ckpt")

    def save_as_on_a_signal(_):
        if trainer.global_step == 2:
            with pytest.warns(match="in the middle of a step"):
                trainer.save_checkpoint(folder / "in_backward.ckpt")

    def watch_the_loss(trainer, module, loss):
        loss.register_hook(save_as_on_a_signal)

    callback = LambdaCallback(on_train_batch_start=save_alone, on_before_backward=watch_the_loss)
    trainer, model, batches = sharing_lightning(rank, callback)
    trainer.fit(model, batches)
    assert_unbroken(rank, model)
    trainer.save_checkpoint(folder / "together.ckpt")
    for name, states in [("alone", 1), ("in_backward", 0), ("together", rank.size)]:
        checkpoint = torch.load(folder / f"{name}.ckpt")
        assert checkpoint["state_dict"].keys() == model.state_dict().keys()
        assert len(list(folder.glob(f"{name}.ckpt.gradwire/*"))) == states
    trainer, model, batches = sharing_lightning(rank)
    with pytest.warns(match=r"alone\.ckpt\.gradwire, which holds gradwire's state of only 1 of 3"):
        trainer.fit(model, batches, ckpt_path=folder / "alone.ckpt")


def test_lightning_saves_the_weights_even_where_it_cannot_have_the_residuals(lightning):
    lightning(save_out_of_turn)


def keep_the_best(rank, folder):
    from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint

    def log(trainer, module, *_):
        module.log("own", 10.0 * rank.index + trainer.global_step)

    saving = ModelCheckpoint(folder, "{own:.0f}", "own", mode="max", save_last="link", every_n_train_steps=1)
    callbacks = [LambdaCallback(on_train_batch_end=log), saving]
    trainer, model, batches = sharing_lightning(rank, *callbacks, enable_checkpointing=True, max_epochs=1)
    trainer.fit(model, batches)
    dist.barrier()
    assert {path.name for path in folder.iterdir()} == {"own=2.ckpt", "own=2.ckpt.gradwire", "last.ckpt"}
    assert (folder / "own=2.ckpt").stat().st_size < 1.2 * 4 * len(weights_of(model))
    resume_lightning(rank, folder / "last.ckpt")
    trainer.save_checkpoint(f"file://{folder}/by [url].ckpt")
    resume_lightning(rank, folder / "by [url].ckpt")


def test_lightnings_folders_follow_rank_0s_names_and_go_with_their_checkpoints(lightning):
    lightning(keep_the_best)


def validate_an_earlier_checkpoint(rank, folder):
    model, _ = fit_lightning(rank, folder, resumes=False)
    trainer, batches = model.trainer, torch.utils.data.DataLoader(range(SAVED_STEP))
    model.validation_step = lambda batch: None
    trainer.validate(model, batches, ckpt_path=folder / f"step={SAVED_STEP}.ckpt", verbose=False)
    trainer.fit_loop.max_epochs += 1
    trainer.fit(model, batches)
    assert_unbroken(rank, model, [*range(SAVED_STEP), STEPS, STEPS + 1])


def test_lightning_fits_on_with_the_residuals_of_the_weights_that_validate_loaded(lightning):
    lightning(validate_an_earlier_checkpoint)
