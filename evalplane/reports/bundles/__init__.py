"""Runs that travel as files: bundles, and run folders away from their store. Nothing read here is trusted."""
