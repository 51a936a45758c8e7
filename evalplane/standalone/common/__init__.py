"""Linux facilities that the runner, an agent's box and the host's helpers share."""
