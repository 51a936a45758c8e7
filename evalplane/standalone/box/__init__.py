"""The main process of a solver's or a grader's box. The worker also imports `link` and `trees`."""
