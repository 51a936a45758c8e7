"""The proxy through which a box reaches the network."""
