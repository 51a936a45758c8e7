"""`play`: a terminal UI in which a person is the model."""
