"""The `kubernetes` tier: a Job for each box."""
