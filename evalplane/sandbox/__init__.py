"""Boxes, and the warm path for running programs in them."""
