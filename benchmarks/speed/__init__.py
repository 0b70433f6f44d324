"""The time of an optimizer step, beside stock PyTorch and the memory-bandwidth floor."""
