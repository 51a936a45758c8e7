"""Code that runs outside evalplane's environment: standard library only, Python 3.9 or later.

Each folder runs in one place, and a box is given only the folders that it needs. `trainer.py` runs in a trainer.
"""
