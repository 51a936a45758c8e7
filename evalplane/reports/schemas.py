"""JSON Schema for what evalplane writes. `python -m evalplane.reports.schemas DIR` exports it."""

import json
import sys
from pathlib import Path

from evalplane.domain.base import Frozen
from evalplane.domain.comparison import Comparison, Table
from evalplane.domain.proofs import Replay, Verification
from evalplane.domain.report import Report
from evalplane.reports.bundles import rows
from evalplane.reports.run_folder import SavedRun, TraceLine

_MODELS: dict[str, type[Frozen]] = {
    "run": SavedRun,
    "trace": TraceLine,
    "report": Report,
    "comparison": Comparison,
    "table": Table,
    "verification": Verification,
    "replay": Replay,
    **rows.SCHEMAS,
}


def schema_files() -> dict[str, str]:
    return {
        f"{name}.schema.json": json.dumps(model.model_json_schema(), indent=2) + "\n" for name, model in _MODELS.items()
    }


if __name__ == "__main__":
    for name, text in schema_files().items():
        Path(sys.argv[1], name).write_text(text)
