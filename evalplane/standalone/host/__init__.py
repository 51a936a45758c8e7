"""Helper processes that run on the host, outside any box."""
