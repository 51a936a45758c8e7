"""Grades rewards: the graders and boxes of a run, with no queue in the database between request and box."""
