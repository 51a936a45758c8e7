"""BigCodeBench: tasks that call many libraries, graded by unittest."""
