"""The `container` and `gvisor` tiers, on Podman or Docker."""
