"""The experiments of the ACSS paper, through the public API."""
