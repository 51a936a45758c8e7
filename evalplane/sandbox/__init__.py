"""Boxes (sandboxes), and the warm runner, which reuses a started box to run programs quickly."""
