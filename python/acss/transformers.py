"""The probe under Hugging Face's Trainer."""

from acss.integrations.transformers import ProbeMixin, Trainer

__all__ = ["ProbeMixin", "Trainer"]
