"""Harbor tasks, Terminal-Bench 2 among them."""
