"""The step-size rules, one to a file."""
