import copy
from functools import partial

import pytest
import torch
import transformers
from torch import nn

import acss
from acss.transformers import Trainer
from helpers import batches, loss_of, network
from ranks import on_ranks
from stacks import RULES, STEPS, TOLERANCE, in_thirds, optimizer_for, oracle_after

DATA = batches(STEPS)


class Model(nn.Module):
    """Like a language model's, its loss is a sum over the labelled items of the whole step."""

    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x, labels, num_items_in_batch=None, **kwargs):
        dtype = self.net[0].weight.dtype
        return {"loss": loss_of(self.net, x.to(dtype)) * len(labels) / num_items_in_batch}


class OracleSeeds(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        torch.manual_seed(state.global_step)


def trainer_for(rule, net, folder, trainer_class=Trainer, rows=4, **options):
    defaults = {
        "per_device_train_batch_size": rows,
        "gradient_accumulation_steps": 3,
        "num_train_epochs": 1,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0,
        "save_strategy": "no",
        "train_sampling_strategy": "sequential",
    }
    quiet = {"use_cpu": True, "report_to": "none", "disable_tqdm": True}
    model = Model(copy.deepcopy(net))
    return trainer_class(
        model,
        transformers.TrainingArguments(folder, **defaults | quiet | options),
        train_dataset=[{"x": row, "labels": torch.tensor([0])} for row in DATA.flatten(0, 1)],
        optimizers=(optimizer_for(rule, model.parameters()), None),
        callbacks=[OracleSeeds()],
    )


@pytest.mark.parametrize("rule", RULES)
def test_accumulation_and_resuming(rule, tmp_path):
    oracle = oracle_after(rule, net := network(), DATA, in_thirds)
    for checkpoint in (None, str(tmp_path / "checkpoint-5")):
        trainer = trainer_for(rule, net, tmp_path, save_strategy="steps", save_steps=5)
        trainer.train(resume_from_checkpoint=checkpoint)
        oracle.assert_matches(trainer.model.parameters(), TOLERANCE)
        assert trainer.model.net[1].num_batches_tracked == 3 * STEPS


@pytest.mark.gpu
@pytest.mark.parametrize("rule", RULES)
def test_accumulation_on_a_gpu(rule, tmp_path):
    trainer = trainer_for(rule, net := network(), tmp_path, use_cpu=False)
    trainer.train()
    oracle = oracle_after(rule, net.cuda(), DATA.cuda(), in_thirds)
    oracle.assert_matches(trainer.model.parameters(), TOLERANCE)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_on_a_gpu(precision, tmp_path):
    net = network(dropout=0, batch_norm=False).float()
    options = {precision: True, "use_cpu": False, "logging_steps": 1}
    trainer = trainer_for("Curvature", net, tmp_path, **options)
    if scaler := trainer.accelerator.scaler:  # its first scale would overflow, and skip steps
        scaler.load_state_dict(scaler.state_dict() | {"scale": 256.0})
    trainer.train()
    ratios = [log["acss/ratio"] for log in trainer.state.log_history[:-1]]
    assert ratios == pytest.approx(oracle_after("Curvature", net, DATA).ratios, rel=0.25)


@pytest.mark.parametrize("rule", ["Curvature", "None", "AutoLR", "SharpnessAware"])
def test_clipping(rule, tmp_path):
    trainer = trainer_for(rule, net := network(), tmp_path, max_grad_norm=0.1)
    trainer.train()
    oracle = oracle_after(rule, net, DATA, in_thirds, clip=0.1)
    oracle.assert_matches(trainer.model.parameters(), TOLERANCE)


def test_logs_show_the_real_loss_once_with_the_ratio_and_the_rate(tmp_path):
    trainer = trainer_for("Curvature", net := network(), tmp_path, logging_steps=1)
    trainer.train()
    logs = trainer.state.log_history[:-1]
    ratios = oracle_after("Curvature", net, DATA, in_thirds).ratios
    assert [log["acss/ratio"] for log in logs] == pytest.approx(ratios)
    assert [log["acss/lr"] for log in logs] == [1e-3] * STEPS
    torch.manual_seed(0)
    assert logs[0]["loss"] == pytest.approx(in_thirds(net, DATA[0]).item())


def test_mixed_precision(tmp_path):
    net = network(dropout=0, batch_norm=False).float()
    trainer = trainer_for("Curvature", net, tmp_path, bf16=True, logging_steps=1)
    trainer.train()
    ratios = [log["acss/ratio"] for log in trainer.state.log_history[:-1]]
    assert ratios == pytest.approx(oracle_after("Curvature", net, DATA).ratios, rel=0.25)


@pytest.mark.parametrize("rule", RULES)
def test_the_stock_trainer_is_right_or_names_ours(rule, tmp_path):
    trainer = trainer_for(rule, net := network(), tmp_path, transformers.Trainer)
    if rule in ("None", "Normalized", "Clipped", "AutoLR"):
        trainer.train()
        oracle = oracle_after(rule, net, DATA, in_thirds)
        oracle.assert_matches(trainer.model.parameters(), TOLERANCE)
    else:
        with pytest.raises(RuntimeError, match=r"acss\.transformers\.Trainer"):
            trainer.train()


def test_auto_lr_is_told_the_runs_length_unless_the_user_has(tmp_path):
    for given, told in ((None, STEPS), (500, 500)):
        trainer = trainer_for("AutoLR", network(), tmp_path, logging_steps=1)
        (optimizer := trainer.optimizer).step_size = acss.AutoLR(steps=given)
        trainer.train()
        assert optimizer.step_size.steps == told
        assert trainer.state.log_history[-2]["acss/ceiling"] == optimizer.stats.ceiling


def test_the_default_optimizer_follows_the_arguments(tmp_path):
    options = {"learning_rate": 0.3, "weight_decay": 0.2, "adam_beta2": 0.9, "use_cpu": True}
    arguments = transformers.TrainingArguments(tmp_path, **options)
    optimizer = Trainer(Model(network()), arguments, step_size=acss.AutoLR()).create_optimizer()
    assert type(optimizer) is acss.AdamW and optimizer.step_size == acss.AutoLR()
    found = [(g["lr"], g["betas"], g["weight_decay"]) for g in optimizer.param_groups]
    assert found == [(0.3, (0.9, 0.9), 0.2), (0.3, (0.9, 0.9), 0)]


def plain_arguments(folder, **options):
    quiet = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "save_strategy": "no"}
    return transformers.TrainingArguments(folder, **{"max_steps": 4} | quiet | options)


ROWS = [{"x": row, "labels": torch.tensor([0])} for row in DATA.flatten(0, 1)]
AT_ITS_CAP = acss.Curvature(1.0, normalize=False)  # which makes ACSS the plain optimizer


@pytest.mark.parametrize("optim", ["adamw_torch", "adamw_torch_fused", "sgd", "adagrad", "rmsprop"])
def test_optim_is_honoured_also_in_a_second_run(optim, tmp_path):
    def train(cls, **options):
        torch.manual_seed(0)
        arguments = plain_arguments(tmp_path, optim=optim, learning_rate=1e-3, weight_decay=0.1)
        trainer = cls(Model(network()), arguments, train_dataset=ROWS, **options)
        trainer.train(), trainer.train()
        return trainer.model.state_dict()

    torch.testing.assert_close(train(Trainer, step_size=AT_ITS_CAP), train(transformers.Trainer))


def test_an_optim_that_we_lack_is_refused(tmp_path):
    trainer = Trainer(
        Model(network()), plain_arguments(tmp_path, optim="adafactor"), train_dataset=ROWS
    )
    with pytest.raises(ValueError, match="Adafactor"):
        trainer.train()


def test_each_trial_of_a_search_has_its_own_rate(tmp_path):
    rates = []

    class Spy(transformers.TrainerCallback):
        def on_train_begin(self, *args, optimizer, **kwargs):
            rates.append(optimizer.param_groups[0]["initial_lr"])

    options = {"train_dataset": ROWS, "eval_dataset": ROWS, "callbacks": [Spy()]}
    arguments = plain_arguments(tmp_path, prediction_loss_only=True)
    trainer = Trainer(model_init=lambda: Model(network()), args=arguments, **options)
    trainer.hyperparameter_search(
        lambda trial: {"learning_rate": 10.0 ** -(trial.number + 1)},
        lambda _: 0.0,
        3,
        backend="optuna",
    )
    assert rates == [0.1, 0.01, 0.001]


@pytest.mark.parametrize("in_probe", [False, True])
def test_a_retry_after_running_out_of_memory_starts_clean(in_probe, tmp_path):
    def train(cls, **options):
        class Hungry(Model):
            def forward(self, x, labels, num_items_in_batch=None, **kwargs):
                is_now = not (cls is Trainer and in_probe) or trainer.optimizer.optimizer.probing
                if len(x) > 7 and is_now:
                    raise torch.OutOfMemoryError("CUDA out of memory.")
                return super().forward(x, labels, num_items_in_batch)

        torch.manual_seed(0)
        settings = {"auto_find_batch_size": True, "gradient_accumulation_steps": 2}
        model = Hungry(network(dropout=0, batch_norm=False))
        trainer = cls(model, plain_arguments(tmp_path, **settings), train_dataset=ROWS, **options)
        trainer.train()
        return trainer.model.state_dict()

    torch.testing.assert_close(train(Trainer, step_size=AT_ITS_CAP), train(transformers.Trainer))


def test_the_log_shows_the_rate_in_effect(tmp_path):
    trainer = trainer_for("Polyak", network(), tmp_path, logging_steps=1)
    trainer.train()
    assert trainer.state.log_history[-2]["learning_rate"] == trainer.optimizer.optimizer.stats.lr


def train_on_a_rank(folder):
    for rule in RULES:
        torch.manual_seed(0)
        net = network(dropout=0, batch_norm=False)
        trainer = trainer_for(rule, net, folder, rows=2, ddp_backend="gloo")
        trainer.train()
        assert isinstance(trainer.model_wrapped, nn.parallel.DistributedDataParallel)
        oracle_after(rule, net, DATA).assert_matches(trainer.model.parameters(), TOLERANCE)


def test_two_processes(tmp_path):
    on_ranks(2, [partial(train_on_a_rank, tmp_path)])
