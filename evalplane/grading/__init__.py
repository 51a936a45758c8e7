"""The contract that every taskset implements."""
