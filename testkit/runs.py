"""Synthetic runs in memory, and bundles that tests can unpack, edit and repack."""

import hashlib
import json
import zipfile
from datetime import UTC, datetime

from evalplane.domain.datasets import Description
from evalplane.domain.failures import Status
from evalplane.domain.limits import Limits
from evalplane.domain.runs import DatasetInfo, Manifest, Run, RunSpec, RuntimeInfo, SolverSpec
from evalplane.domain.trials import TrialRecord, Verdict
from evalplane.reports.comparison import ComparedRun
from evalplane.reports.tally import Tally


def make_verdict(outcome):
    """True passes, False fails, None is an infrastructure error, and a number is a score."""
    if outcome is None:
        return Verdict(status=Status.INFRA_ERROR, reason="the box did not start: no space")
    status = {True: "passed", False: "test_failure"}[outcome] if isinstance(outcome, bool) else "scored"
    return Verdict(status=status, rewards={"reward": float(outcome)})


class SyntheticRun:
    """`outcomes` has a list for each task."""

    def __init__(self, outcomes, name="a", labels=None, day=1, first_task=0, task_ids=None, **changes):
        task_ids = task_ids or [f"T/{first_task + n}" for n in range(len(outcomes))]
        self.name, self._planned = name, dict(zip(task_ids, map(len, outcomes), strict=True))
        fields = {
            "taskset": "own",
            "dataset": DatasetInfo(version="custom", digest="d", tasks=len(outcomes), file_sha256="f"),
            "tasks": len(outcomes),
            "trials": sum(self._planned.values()),
            "trials_digest": "t",
            "solver": SolverSpec(kind="nop"),
            "grader_digest": "g",
            "rewards": ("reward",),
            "k": (1,),
            "runtime": RuntimeInfo(python="3", machine="m", packages={}),
            "limits": Limits(),
            "cache": True,
        }
        manifest = Manifest(**fields | changes)
        self.tally = Tally(manifest, self._planned)
        for task_id, task in zip(self._planned, outcomes, strict=True):
            for sample, outcome in enumerate(task):
                verdict = outcome if isinstance(outcome, Verdict) else make_verdict(outcome)
                named = {"sequence": 1, "task_id": task_id, "sample": sample}
                self.tally.add(TrialRecord(**named, answer=None, verdict=verdict, cached=False, graded_as=None))
        unset = dict.fromkeys(["finished_at", "owner", "pause", "obstacle", "folder", "damage"])
        self.run = Run(
            id=name,
            created_at=datetime(2025, 1, day, tzinfo=UTC),
            state="finished",
            spec=RunSpec(taskset=manifest.taskset, labels=labels or {}),
            manifest=manifest,
            counts=self.tally.counts,
            last_sequence=0,
            **unset,
        )
        self.scores, self.entrant = self.tally.scores, ComparedRun(name, self.run, self.tally.scores())

    def trials_per_task(self):
        return self._planned

    def report(self, groups=None):
        return self.tally.report(self.run, None, Description(groups or {}))


def sha(data):
    return hashlib.sha256(data).hexdigest()


class Parts(dict):
    """A bundle's files, by name. It knows only what docs/reference/bundles.md says of them."""

    @classmethod
    def from_zip(cls, path):
        with zipfile.ZipFile(path) as archive:
            return cls({name: archive.read(name) for name in archive.namelist()})

    def rows(self, name):
        return [json.loads(line) for line in self[name].splitlines()]

    def edit_row(self, name, number, change):
        """`change` alters the row in place. None drops it."""
        lines = self[name].splitlines(keepends=True)
        row = json.loads(lines[number])
        if change:
            change(row)
        lines[number] = (json.dumps(row) + "\n").encode() if change else b""
        self[name] = b"".join(lines)
        return row

    def edit(self, name, change):
        fields = json.loads(self[name])
        change(fields)
        self[name] = json.dumps(fields, sort_keys=True, separators=(",", ":")).encode()

    def sign_rows(self):
        digests = {
            kind: {
                (row["task_id"], row["sample"]): sha(line)
                for line in self[f"{kind}s.jsonl"].splitlines(keepends=True)
                for row in [json.loads(line)]
            }
            for kind in ("answer", "verdict")
        }
        rows = [
            row | {kind: digests[kind].get((row["task_id"], row["sample"])) for kind in digests}
            for row in self.rows("trials.jsonl")
        ]
        self["trials.jsonl"] = "".join(json.dumps(row) + "\n" for row in rows).encode()

    def sign_files(self):
        self["SHA256SUMS"] = "".join(
            f"{sha(data)}  {name}\n" for name, data in self.items() if name != "SHA256SUMS"
        ).encode()

    def save(self, path):
        with zipfile.ZipFile(path, "w") as archive:
            for name, data in self.items():
                archive.writestr(name, data)
        return path

    def forge(self, command, path="forged.zip"):
        """Recomputes every digest and figure, as a careful forger would."""
        self.sign_rows()
        self.sign_files()
        self["report.json"] = json.dumps(command("verify", self.save(path), "--json").json["report"]).encode()
        self.sign_files()
        return self.save(path)
