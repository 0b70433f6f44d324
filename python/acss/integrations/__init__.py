"""The probe inside frameworks that own the training loop."""
