"""Distinguishes runs that have the same labels in a table, by how they were graded and answered."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from evalplane.domain.agents import JUDGE
from evalplane.domain.base import json_digest
from evalplane.domain.runs import Run
from evalplane.domain.text import size_text
from evalplane.reports.reader import RunReader

Settings = Mapping[str, str]

_DIGEST_LENGTH, _MAX_VALUE_LENGTH = 12, 40
_SIZES = ("memory", "disk", "output")


def grading_settings(source: RunReader) -> Settings:
    """Runs of one taskset share a column if these are equal."""
    manifest = source.run.manifest
    limits = {name: size_text(value) if name in _SIZES else value for name, value in manifest.limits}
    settings = {
        "data": manifest.dataset.digest[:_DIGEST_LENGTH],
        "tasks": json_digest(sorted(source.trials_per_task()))[:_DIGEST_LENGTH],
        "grader": manifest.grader_digest[:_DIGEST_LENGTH],
        **{f"limits.{name}": _text(value) for name, value in limits.items()},
    }
    judge = manifest.agents and manifest.agents.roles.get(JUDGE)
    if judge:
        settings["judge"] = f"{judge.name} {json_digest(judge.model_dump())[:4]}"
    return {**settings, "sandbox": "none"} if manifest.tier == "unsafe" else settings


def differing_keys(all_settings: Sequence[Settings]) -> list[str]:
    keys = dict.fromkeys(key for settings in all_settings for key in settings)
    differing = [key for key in keys if len({settings.get(key) for settings in all_settings}) > 1]
    # Different data usually means different tasks, so the data's digest is enough.
    if "data" in differing and len({settings["data"] for settings in all_settings}) == len(all_settings):
        return [key for key in differing if key != "tasks"]
    return differing


def settings_text(settings: Settings, keys: Iterable[str]) -> str:
    return ", ".join(f"{key}={settings[key]}" for key in keys if key in settings)


def split_into_variants(
    newest_first: Sequence[RunReader], solvers: Mapping[str, str], has_score: Callable[[Run], bool]
) -> dict[str, list[RunReader]]:
    """Splits the runs that fit one cell into named variants.

    A run is listed behind another only if it has no score, or if it has the same answers and settings. A regrade never
    stands in for a run that is not one.
    """
    repeats: dict[str, list[RunReader]] = defaultdict(list)
    for source in newest_first:
        run = source.run
        if has_score(run):
            repeats[json_digest(_is_regrade(run), _settings(run, solvers), _answers(run))].append(source)
    groups = list(repeats.values())
    for source in newest_first:
        if not has_score(source.run):
            alike = (group for group in groups if _is_regrade(group[0].run) <= _is_regrade(source.run))
            group = next(alike, None)
            if group is None:
                group = []
                groups.append(group)
            group.append(source)

    shown = [group[0].run for group in groups]
    among_all = differing_keys([_settings(run, solvers) for run in shown])
    among_originals = differing_keys([_settings(run, solvers) for run in shown if not _is_regrade(run)])
    variants: dict[str, list[RunReader]] = {}
    for run, group in zip(shown, groups, strict=True):
        is_marked = _is_regrade(run) and len(shown) > 1
        differences = settings_text(_settings(run, solvers), among_all if is_marked else among_originals)
        parts = ["regraded" if is_marked else "", differences]
        if ", ".join(filter(None, parts)) in variants:
            parts.append(f"earlier run {run.id}")
        variants.setdefault(", ".join(filter(None, parts)), []).extend(group)
    return variants


def _is_regrade(run: Run) -> bool:
    return run.manifest.solver.kind == "run"


def _answers(run: Run) -> str | None:
    """Returns a key that is equal for runs that graded the same programs. A model's answers differ in each run."""
    manifest = run.manifest
    return run.id if manifest.models or manifest.agents else manifest.solver.answers_digest


def _settings(run: Run, solvers: Mapping[str, str]) -> Settings:
    manifest, solver = run.manifest, run.manifest.solver
    fields: dict[str, Any] = {"solver": solvers[run.id], "sanitize": solver.sanitize, "trials": manifest.trials}
    if solver.model:
        fields |= solver.model.model_dump(exclude={"name", "revision"})
    if solver.agent:
        fields |= {f"agent.{name}": value for name, value in solver.agent}
    if manifest.agents:
        fields |= {f"role.{role}": model.name for role, model in manifest.agents.roles.items()}
    fields |= {"sandbox": manifest.tier, "runtime": manifest.runtime.digest[:_DIGEST_LENGTH]}
    return {name: _text(value) for name, value in fields.items()}


def _text(value: object) -> str:
    """Formats a value briefly. Long values are truncated and given a digest, so that they stay distinct."""
    text = value if isinstance(value, str) else json.dumps(value, default=str).removesuffix(".0")
    return text if len(text) <= _MAX_VALUE_LENGTH else f"{text[:20]}...{json_digest(text)[:6]}"
