"""Tasksets that users write in Python."""
