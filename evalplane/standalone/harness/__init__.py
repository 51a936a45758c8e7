"""Test harnesses, which run as jobs of the warm box."""
