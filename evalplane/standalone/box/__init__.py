"""The main process of a solver's or a grader's box. `link` and `trees` also serve the worker's side."""
