"""Tests that come with a reward request: asserts, function cases, or pairs of input and output."""
