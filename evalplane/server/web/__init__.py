"""The read-only web view."""
