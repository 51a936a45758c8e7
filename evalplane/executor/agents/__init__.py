"""The agents that `Context.agent` runs."""
