"""Tasksets whose source is packed and stored with the run."""
