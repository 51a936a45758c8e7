"""The ways out of a box: the model proxy and the egress proxy."""
