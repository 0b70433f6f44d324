"""Lightning, with accumulation and clipping. ProbeCallback is the only addition."""

import lightning as L
import torch
from torch.utils.data import DataLoader

import acss
from examples.toy import batches, loss_of, network


class Regression(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.network = network()

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        self.log("loss", loss := loss_of(self.network, batch))
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return acss.AdamW(self.parameters(), lr=1e-2)


trainer = L.Trainer(
    callbacks=[acss.lightning.ProbeCallback()],
    accumulate_grad_batches=2,
    gradient_clip_val=1.0,
    max_epochs=1,
    logger=False,
    enable_checkpointing=False,
)
trainer.fit(Regression(), DataLoader(batches(200), batch_size=None))
print(f"Final loss: {trainer.callback_metrics['loss']:.3f}")
