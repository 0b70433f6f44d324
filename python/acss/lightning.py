"""The probe under Lightning: `Trainer(callbacks=[acss.lightning.ProbeCallback()])`."""

from acss.integrations.lightning import ProbeCallback

__all__ = ["ProbeCallback"]
