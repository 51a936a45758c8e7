"""Wiring: settings, the embedded stack, and planning and following a run."""
