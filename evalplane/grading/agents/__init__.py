"""What tasksets for agents share: artifacts, judges and control runs. It is part of the public contract."""

from evalplane.grading.agents.artifacts import (
    TOO_LARGE,
    Artifact,
    copy_artifacts,
    gather_artifacts,
    restore_artifacts,
    stage_folder,
)
from evalplane.grading.agents.controls import (
    BROKE_GRADING,
    BY_REFERENCE,
    REWARD,
    TRIAL_NOTES,
    ControlResults,
    asks_for_processes,
    end_unneeded,
    setting_up,
)
from evalplane.grading.agents.judges import JUDGE_REWARD, TASK_REWARD, judged, needs_with, shares_the_box, unjudged

__all__ = [
    "BROKE_GRADING",
    "BY_REFERENCE",
    "JUDGE_REWARD",
    "REWARD",
    "TASK_REWARD",
    "TOO_LARGE",
    "TRIAL_NOTES",
    "Artifact",
    "ControlResults",
    "asks_for_processes",
    "copy_artifacts",
    "end_unneeded",
    "gather_artifacts",
    "judged",
    "needs_with",
    "restore_artifacts",
    "setting_up",
    "shares_the_box",
    "stage_folder",
    "unjudged",
]
