"""Fused optimizer kernels. Importing this package registers `torch.ops.acss`."""

from acss_kernels import library as library
from acss_kernels.backends import backend_for
from acss_kernels.rules import rule_options
from acss_kernels.state import new_state

__all__ = ["backend_for", "new_state", "rule_options"]
