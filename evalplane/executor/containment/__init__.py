"""The containment suite: hostile programs, aimed only at canaries that the suite itself makes."""
