import copy
import csv
import logging

import lightning as L
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader
from torchmetrics import SumMetric

import acss
from acss.lightning import ProbeCallback
from helpers import batches, loss_of, network, objective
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


@pytest.mark.parametrize("rule", ["Curvature", "None", "AutoLR"])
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
def test_mixed_precision(rule, precision):
    scaler = torch.amp.GradScaler("cpu", 256.0) if precision == "16-mixed" else None
    net = network(dropout=0, batch_norm=False).float()
    module = Module(rule, copy.deepcopy(net))
    plugins = [MixedPrecision(precision, "cpu", scaler)]
    trainer_for(plugins=plugins, accumulate_grad_batches=3).fit(module, loader(DATA, 4))
    start, end = (torch.nn.utils.parameters_to_vector(m.parameters()) for m in (net, module))
    right = torch.cat([torch.tensor(w).flatten() for w in oracle_after(rule, net, DATA).weights])
    assert (end - right).norm() < 0.1 * (start - right).norm()


@pytest.mark.parametrize("rule", RULES)
def test_forgetting_the_callback_is_right_or_names_it(rule):
    module = Module(rule, copy.deepcopy(net := network()))
    trainer = trainer_for(callbacks=[], accumulate_grad_batches=3, precision="64-true")
    if rule in ("None", "Normalized", "Clipped"):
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


def test_two_processes():
    on_ranks(2, [fit_on_a_rank])
