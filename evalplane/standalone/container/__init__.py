"""The first processes of a container or a pod."""
