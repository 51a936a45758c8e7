"""The web view: pages that only read."""
