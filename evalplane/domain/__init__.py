"""Domain types, the core interface, and the failure table."""
