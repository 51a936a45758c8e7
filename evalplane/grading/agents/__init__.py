"""What all tasksets for agents share: their base, artifacts and judges."""
