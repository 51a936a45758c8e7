"""The worker, and the two engines that host it: in this process, or on Ray."""
