"""What tasksets for agents share: artifacts, judges and control runs. It is part of the public contract."""

from evalplane.grading.agents.artifacts import (
    ARTIFACT_TOO_LARGE,
    Artifact,
    copy_artifacts,
    gather_artifacts,
    restore_artifacts,
    upload_folder,
)
from evalplane.grading.agents.controls import (
    BROKE_GRADING,
    BY_REFERENCE,
    REWARD,
    TRIAL_NOTES,
    ControlResults,
    as_setup_fault,
    asks_for_processes,
    end_unneeded_processes,
)
from evalplane.grading.agents.judges import (
    JUDGE_REWARD,
    TASK_REWARD,
    grade_with_judge,
    judge_shares_box,
    needs_with_judge,
    with_zero_judge_reward,
)

__all__ = [
    "ARTIFACT_TOO_LARGE",
    "BROKE_GRADING",
    "BY_REFERENCE",
    "JUDGE_REWARD",
    "REWARD",
    "TASK_REWARD",
    "TRIAL_NOTES",
    "Artifact",
    "ControlResults",
    "as_setup_fault",
    "asks_for_processes",
    "copy_artifacts",
    "end_unneeded_processes",
    "gather_artifacts",
    "grade_with_judge",
    "judge_shares_box",
    "needs_with_judge",
    "restore_artifacts",
    "upload_folder",
    "with_zero_judge_reward",
]
