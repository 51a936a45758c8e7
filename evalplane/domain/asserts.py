"""What the grader of asserts and the tests' process in a box agree on."""

from evalplane.standalone.harness.probes import EQUALITY_METHOD
from evalplane.standalone.harness.suite import FURTHER_NAMES, PASSED, USUAL_NAMES, StepResult, SuitePlan

__all__ = ["EQUALITY_METHOD", "FURTHER_NAMES", "PASSED", "USUAL_NAMES", "StepResult", "SuitePlan"]
