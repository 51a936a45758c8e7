"""What contest tasksets share: stored tests, the index of a dataset, and the judge."""
