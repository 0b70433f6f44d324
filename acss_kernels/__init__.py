"""Fused optimizer kernels. Importing this package registers `torch.ops.acss`."""

from acss_kernels import ops as ops
from acss_kernels.rules import rule_options
from acss_kernels.selection import backend_for
from acss_kernels.state import new_state

__all__ = ["backend_for", "new_state", "rule_options"]
