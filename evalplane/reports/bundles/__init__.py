"""Reads and writes runs as files: bundles, and run folders without their store. Nothing read here is trusted."""
