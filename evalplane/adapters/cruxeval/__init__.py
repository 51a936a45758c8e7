"""CRUXEval: predicting a short function's output, or an input that gives it."""
