"""The warm box: a fork server that runs one graded program at a time."""
