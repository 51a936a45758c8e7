"""Finds the program in a model's reply, for every taskset and for rewards."""
