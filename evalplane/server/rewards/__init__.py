"""Serves rewards: admits requests, has them graded on this machine, and keeps their records."""
