import copy
import csv
import logging
from functools import partial

import lightning as L
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from lightning.pytorch.tuner import Tuner
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader
from torchmetrics import SumMetric

import acss
from acss.lightning import ProbeCallback
from helpers import batches, loss_of, network, objective
from oracle import Oracle
from ranks import on_ranks
from stacks import RULES, STEPS, TOLERANCE, in_thirds, optimizer_for, oracle_after

DATA = batches(STEPS)
pytestmark = pytest.mark.filterwarnings("ignore:::lightning")
logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)


class Module(L.LightningModule):
    def __init__(self, rule, net):
        super().__init__()
        self.rule, self.net, self.rows_seen = rule, net, SumMetric()

    def on_train_batch_start(self, batch, index):
        if index % self.trainer.accumulate_grad_batches == 0:
            torch.manual_seed(self.global_step)  # the oracle's dropout masks

    def training_step(self, batch, index):
        x = batch.pop("x")
        loss = loss_of(self.net, x.to(self.dtype))
        self.rows_seen.update(len(x))
        self.log("loss", loss, batch_size=len(x))
        return loss

    def configure_optimizers(self):
        return optimizer_for(self.rule, self.parameters())


def trainer_for(**options):
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "logger": False}
    settings = {"accelerator": "cpu", "max_epochs": 1, "callbacks": [ProbeCallback()]}
    return L.Trainer(enable_model_summary=False, **quiet | settings | options)


def loader(data, rows):
    return DataLoader([{"x": row} for row in data.flatten(0, 1)], batch_size=rows)


@pytest.mark.parametrize("rule", RULES)
def test_accumulation_with_dropout_and_batch_norm(rule):
    module = Module(rule, copy.deepcopy(net := network()))
    trainer_for(accumulate_grad_batches=3, precision="64-true").fit(module, loader(DATA, 4))
    oracle_after(rule, net, DATA, in_thirds).assert_matches(module.parameters(), TOLERANCE)
    assert module.net[1].num_batches_tracked == 3 * STEPS
    assert module.rows_seen.compute() == DATA[..., 0].numel()


@pytest.mark.gpu
@pytest.mark.parametrize("rule", RULES)
def test_accumulation_on_a_gpu(rule):
    module = Module(rule, copy.deepcopy(net := network()))
    trainer = trainer_for(accelerator="gpu", accumulate_grad_batches=3, precision="64-true")
    trainer.fit(module, loader(DATA, 4))
    oracle = oracle_after(rule, net.cuda(), DATA.cuda(), in_thirds)
    oracle.assert_matches(module.parameters(), TOLERANCE)


@pytest.mark.parametrize("rule", ["Curvature", "None", "AutoLR", "SharpnessAware"])
def test_clipping(rule):
    module = Module(rule, copy.deepcopy(net := network()))
    trainer_for(gradient_clip_val=0.1, precision="64-true").fit(module, loader(DATA, 12))
    oracle_after(rule, net, DATA, clip=0.1).assert_matches(module.parameters(), TOLERANCE)


def test_logs_show_the_real_loss_once_with_the_ratio_and_the_rate(tmp_path):
    module, logger = Module("Curvature", copy.deepcopy(net := network())), CSVLogger(tmp_path)
    trainer_for(logger=logger, log_every_n_steps=1, precision="64-true").fit(
        module, loader(DATA, 12)
    )
    with open(logger.experiment.metrics_file_path) as file:
        rows = list(csv.DictReader(file))
    oracle = oracle_after("Curvature", net, DATA)
    assert [float(row["acss/ratio"]) for row in rows] == pytest.approx(oracle.ratios)
    assert [float(row["acss/lr"]) for row in rows] == pytest.approx([1e-3] * STEPS)
    first_loss = objective(net, lambda model: loss_of(model, DATA[0]))[1]
    start = [param.detach().numpy() for param in net.parameters()]
    assert float(rows[0]["loss"]) == pytest.approx(first_loss(start))


def test_auto_lr_is_told_the_runs_length():
    module = Module("AutoLR", network())
    optimizer = acss.AdamW(module.parameters(), step_size=acss.AutoLR())
    module.configure_optimizers = lambda: optimizer
    for epochs in (2, 3):
        trainer = trainer_for(max_epochs=epochs, accumulate_grad_batches=3, precision="64-true")
        trainer.fit(module, loader(DATA, 4))
        assert optimizer.step_size.steps == epochs * STEPS


@pytest.mark.parametrize("rule", RULES)
def test_resuming(rule, tmp_path):
    first = trainer_for(precision="64-true")
    first.fit(Module(rule, copy.deepcopy(net := network())), loader(DATA[:4], 12))
    first.save_checkpoint(tmp_path / "half.ckpt")
    trainer_for(precision="64-true", max_epochs=2).fit(
        module := Module(rule, network()), loader(DATA[4:], 12), ckpt_path=tmp_path / "half.ckpt"
    )
    oracle_after(rule, net, DATA).assert_matches(module.parameters(), TOLERANCE)


@pytest.mark.parametrize("rule", ["Curvature", "Polyak", "AutoLR"])
@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_mixed_precision(rule, precision, device):
    scaler = torch.amp.GradScaler(device, 256.0) if precision == "16-mixed" else None
    net = network(dropout=0, batch_norm=False).float()
    module = Module(rule, copy.deepcopy(net))
    plugins = [MixedPrecision(precision, device, scaler)]
    trainer = trainer_for(accelerator=device, plugins=plugins, accumulate_grad_batches=3)
    trainer.fit(module, loader(DATA, 4))
    start, end = (torch.nn.utils.parameters_to_vector(m.parameters()) for m in (net, module))
    right = torch.cat([torch.tensor(w).flatten() for w in oracle_after(rule, net, DATA).weights])
    assert (end - right).norm() < 0.1 * (start - right).norm()


@pytest.mark.parametrize("rule", RULES)
def test_forgetting_the_callback_is_right_or_names_it(rule):
    module = Module(rule, copy.deepcopy(net := network()))
    trainer = trainer_for(callbacks=[], accumulate_grad_batches=3, precision="64-true")
    if rule in ("None", "Normalized", "Clipped", "AutoLR"):
        trainer.fit(module, loader(DATA, 4))
        oracle_after(rule, net, DATA, in_thirds).assert_matches(module.parameters(), TOLERANCE)
    else:
        with pytest.raises(RuntimeError, match=r"acss\.lightning\.ProbeCallback"):
            trainer.fit(module, loader(DATA, 4))


def test_manual_optimization_uses_measure():
    class Manual(Module):
        automatic_optimization = False

        def training_step(self, batch, index):
            def closure():
                self.manual_backward(loss := loss_of(self.net, batch["x"]))
                return loss

            acss.measure(self.optimizers(), closure)
            self.optimizers().step()

    module = Manual("Curvature", copy.deepcopy(net := network()))
    trainer_for(callbacks=[], precision="64-true").fit(module, loader(DATA, 12))
    oracle_after("Curvature", net, DATA).assert_matches(module.parameters(), TOLERANCE)


def fit_plainly(module_class, rule="Curvature", rows=12, data=DATA, **options):
    """Returns the trained module, and its network as it began."""
    module = module_class(rule, copy.deepcopy(net := network(dropout=0)))
    trainer_for(precision="64-true", **options).fit(module, loader(data, rows))
    return module, net


def test_the_other_package_name():
    class Other(pytorch_lightning.LightningModule):
        def training_step(self, batch):
            return loss_of(self.net, batch["x"])

        def configure_optimizers(self):
            return optimizer_for("Curvature", self.parameters())

    module = Other()
    module.net = copy.deepcopy(net := network(dropout=0))
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "logger": False}
    trainer = pytorch_lightning.Trainer(
        accelerator="cpu", max_epochs=1, callbacks=[ProbeCallback()], precision="64-true", **quiet
    )
    trainer.fit(module, loader(DATA, 12))
    oracle_after("Curvature", net, DATA).assert_matches(module.parameters(), TOLERANCE)


@pytest.mark.parametrize("where", ["in place", "rebinding", "callback", "before the step"])
def test_an_edit_after_the_last_backward_pass_counts_as_clipping(where):
    def clip(module):
        grads = [param.grad for param in module.parameters()]
        scale = (0.1 / (torch.nn.utils.get_total_norm(grads) + 1e-6)).clamp(max=1)
        for param in module.parameters():
            param.grad = param.grad.mul_(scale) if where == "in place" else param.grad * scale

    class Clipping(L.Callback):
        def on_after_backward(self, trainer, module):
            clip(module)

    hook = "on_before_optimizer_step" if where == "before the step" else "on_after_backward"
    hooks = {} if where == "callback" else {hook: lambda self, *_: clip(self)}
    callbacks = [Clipping()] * (where == "callback") + [ProbeCallback()]
    module, net = fit_plainly(type("Editing", (Module,), hooks), callbacks=callbacks)
    oracle_after("Curvature", net, DATA, clip=0.1).assert_matches(module.parameters(), TOLERANCE)


def test_an_edit_between_micro_batches_is_replayed():
    class Halving(Module):
        def on_after_backward(self):
            if self.rows_seen.update_count % 2:
                for param in self.parameters():
                    param.grad = param.grad / 2

    def loss(model, x):
        return loss_of(model, x[:6]) / 4 + loss_of(model, x[6:]) / 2

    module, net = fit_plainly(Halving, rows=6, accumulate_grad_batches=2)
    oracle_after("Curvature", net, DATA, loss).assert_matches(module.parameters(), TOLERANCE)


def test_an_epoch_that_is_cut_short_and_batches_that_are_skipped():
    class Irregular(Module):
        def on_train_batch_start(self, batch, index):
            return -1 if (self.current_epoch, index) == (0, 3) else None

        def training_step(self, batch, index):
            return None if index > 2 else super().training_step(batch, index)

    module, net = fit_plainly(Irregular, data=DATA[:6], max_epochs=2, accumulate_grad_batches=2)
    oracle = oracle_after(
        "Curvature",
        net,
        [DATA[:2], DATA[:2], DATA[2:3]],
        lambda m, xs: sum(loss_of(m, x) for x in xs) / 2,
    )
    oracle.assert_matches(module.parameters(), TOLERANCE)


def test_a_batch_transform_with_weights():
    class Transforming(Module):
        def on_after_batch_transfer(self, batch, index):
            return {"x": batch["x"] * self.net[0].weight[0]}

    module, net = fit_plainly(Transforming)
    oracle = oracle_after("Curvature", net, DATA, lambda m, x: loss_of(m, x * m[0].weight[0]))
    oracle.assert_matches(module.parameters(), TOLERANCE)


def test_an_optimizer_that_is_replaced_during_fit():
    class Replacing(L.Callback):
        def on_train_epoch_start(self, trainer, module):
            trainer.optimizers = [module.configure_optimizers()]

    module, net = fit_plainly(
        Module, data=DATA[:3], max_epochs=2, callbacks=[Replacing(), ProbeCallback()]
    )
    oracle = oracle_after("Curvature", net, DATA[:3])
    oracle.states = [{} for _ in oracle.states]
    for x in DATA[:3]:
        oracle.step(*objective(net, lambda model, x=x: loss_of(model, x)))
    oracle.assert_matches(module.parameters(), TOLERANCE)


@pytest.mark.parametrize("rule", ["Curvature", "Polyak"])
def test_weight_averaging_with_batch_norm(rule):
    averaging = L.pytorch.callbacks.StochasticWeightAveraging(1e-3, swa_epoch_start=2)
    module, _ = fit_plainly(
        Module, rule, data=DATA[:3], max_epochs=3, callbacks=[averaging, ProbeCallback()]
    )
    assert module.trainer.current_epoch == 4 and module.trainer.optimizers[0].stats.skipped == 0


@pytest.mark.parametrize("tool", ["lr_find", "scale_batch_size"])
def test_the_tuner_leaves_a_run_that_is_right(tool, tmp_path):
    class Tunable(Module):
        batch_size = 12

        def train_dataloader(self):
            return loader(DATA, self.batch_size)

    module = Tunable("Curvature", copy.deepcopy(net := network(dropout=0)))
    tuner = Tuner(trainer := trainer_for(precision="64-true", default_root_dir=tmp_path))
    if tool == "lr_find":
        search = tuner.lr_find(module, max_lr=1e-4, num_training=STEPS, update_attr=False)
        assert len(search.results["loss"]) == STEPS
    else:
        assert tuner.scale_batch_size(module, init_val=4, max_trials=2) > 4
    module.batch_size = 12
    trainer.fit(module)
    oracle_after("Curvature", net, DATA).assert_matches(module.parameters(), TOLERANCE)


def test_the_rate_monitor_shows_the_rate_in_effect(tmp_path):
    monitor = L.pytorch.callbacks.LearningRateMonitor("step")
    options = {"logger": CSVLogger(tmp_path), "log_every_n_steps": 1}
    module, _ = fit_plainly(Module, "Polyak", callbacks=[monitor, ProbeCallback()], **options)
    with open(options["logger"].experiment.metrics_file_path) as file:
        rates = [float(row["acss/lr"]) for row in csv.DictReader(file) if row["acss/lr"]]
    assert [float(lr) for lr in monitor.lrs["lr-SGD"][1:]] == pytest.approx(rates[:-1])
    assert module.trainer.optimizers[0].param_groups[0]["lr"] == 0.1


def test_manual_optimization_with_a_closure():
    class Manual(Module):
        automatic_optimization = False

        def training_step(self, batch, index):
            self.optimizers().step(lambda: self.manual_backward(loss_of(self.net, batch["x"])))

    module, net = fit_plainly(Manual, callbacks=[])
    oracle_after("Curvature", net, DATA).assert_matches(module.parameters(), TOLERANCE)


@pytest.mark.parametrize("framework", ["manual", "fabric"])
def test_a_hidden_grad_scaler_is_found(framework):
    net, x = network(dropout=0, batch_norm=False).float(), DATA[0].float()
    scaler, rule = torch.amp.GradScaler("cpu", 1024.0), acss.Curvature(1e9)
    oracle = Oracle("SGD", net.parameters(), rule, lr=0.05)
    oracle.step(*objective(net, lambda model: loss_of(model, DATA[0])))
    inner = acss.SGD(net.parameters(), 0.05, step_size=rule)

    def step(model, optimizer, backward):
        acss.measure(optimizer, lambda: backward(loss_of(model, x)))
        optimizer.step()

    class Manual(Module):
        automatic_optimization = False

        def training_step(self, batch, index):
            step(self.net, self.optimizers(), self.manual_backward)

        def configure_optimizers(self):
            return inner

    if framework == "manual":
        plugins = [MixedPrecision("16-mixed", "cpu", scaler)]
        trainer_for(callbacks=[], plugins=plugins).fit(Manual(None, net), loader(DATA[:1], 12))
    else:
        plugins = [L.fabric.plugins.MixedPrecision("16-mixed", "cpu", scaler)]
        fabric = L.Fabric(accelerator="cpu", plugins=plugins)
        step(*fabric.setup(net, inner), fabric.backward)
    assert inner.stats.ratio.item() == pytest.approx(oracle.ratios[0], rel=0.1)


class Configured(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = network()


@pytest.mark.filterwarnings("ignore:LightningCLI's args")
@pytest.mark.parametrize("name", ["AutoLR", "Curvature", "Normalized"])
def test_a_rule_from_a_config_file_gets_its_own_defaults(name):
    optimizer = {
        "class_path": "acss.AdamW",
        "init_args": {"step_size": {"class_path": f"acss.{name}"}},
    }
    cli = LightningCLI(
        Configured, run=False, args={"optimizer": optimizer, "seed_everything": False}
    )
    assert cli.model.configure_optimizers().step_size == getattr(acss, name)()


def fit_on_a_rank():
    for rule in RULES:
        torch.manual_seed(0)
        module = Module(rule, copy.deepcopy(net := network(dropout=0, batch_norm=False)))
        strategy = DDPStrategy(process_group_backend="gloo")
        trainer = trainer_for(
            strategy=strategy,
            devices=2,
            accumulate_grad_batches=3,
            precision="64-true",
            use_distributed_sampler=False,
        )
        trainer.fit(module, loader(DATA.chunk(2, dim=1)[torch.distributed.get_rank()], 2))
        oracle_after(rule, net, DATA).assert_matches(module.parameters(), TOLERANCE)


def resume_under_fsdp2(folder):
    class Sharded(Module):
        def configure_model(self):
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

        def training_step(self, batch, index):
            return loss_of(self.net, batch["x"])

    class Strategy(ModelParallelStrategy):
        def setup_distributed(self):
            """The ranks have met already."""

    torch.manual_seed(0)
    net, rank = network(dropout=0, batch_norm=False), torch.distributed.get_rank()
    for is_distributed in (False, True):
        path = folder / f"{is_distributed}.ckpt"
        for epochs, data in enumerate((DATA[:4], DATA[4:]), start=1):
            strategy = Strategy(2, 1, save_distributed_checkpoint=is_distributed)
            options = {"strategy": strategy, "devices": 2, "use_distributed_sampler": False}
            trainer = trainer_for(max_epochs=epochs, **options)
            module = Sharded("Curvature-held", copy.deepcopy(net))
            trainer.fit(
                module,
                loader(data.chunk(2, dim=1)[rank], 6),
                ckpt_path=path if epochs > 1 else None,
            )
            trainer.save_checkpoint(path)
        weights = [param.full_tensor() for param in module.parameters()]
        oracle_after("Curvature-held", net, DATA).assert_matches(weights, TOLERANCE)


def test_two_processes(tmp_path):
    on_ranks(2, [fit_on_a_rank, partial(resume_under_fsdp2, tmp_path)])
