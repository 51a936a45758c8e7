"""Finds a taskset by its name: one that is installed, or Python of the user's own."""

import difflib
import inspect
import os
import re
import sys
from collections.abc import Mapping
from functools import cache
from importlib.machinery import PathFinder
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from evalplane.domain.errors import BadInput
from evalplane.domain.interface import Cache, Taskset
from evalplane.domain.runs import RunSpec
from evalplane.domain.sources import PREFIX

_GROUP = "evalplane.tasksets"
_SUMMARIES = {
    "harbor": "Harbor and Terminal-Bench 2 tasks, for agents.",
    "humaneval+": "EvalPlus's HumanEval+.",
    "livecodebench": "LiveCodeBench's code generation.",
    "mbpp+": "EvalPlus's MBPP+.",
    "starter": "A few tasks with samples, which need no download.",
    "stdio": "Contest problems of your own.",
}
_OWN = re.compile(r"(?P<place>.+?)(?::(?P<class>[A-Za-z_]\w*))?", re.DOTALL)


def taskset_names() -> list[str]:
    return sorted(entry_points(group=_GROUP).names)


def load_taskset(name: str, options: Mapping[str, Any] | None = None) -> Taskset:
    """Loads a taskset by its name in a manifest, without importing any Python that a user has submitted."""
    if name.startswith(PREFIX) or inspect.isclass(_registered(name)):
        from evalplane.grading.authored.taskset import AuthoredTaskset, Frame

        bare = AuthoredTaskset(name, Frame(source=""))
        return bare.with_options(options) if options and name.startswith(PREFIX) else bare
    taskset: Taskset = _registered(name)
    return taskset.with_options(options) if options else taskset


def taskset_to_plan(spec: RunSpec, cache: Cache) -> Taskset:
    """Loads the taskset that a user named, importing their Python if it is their own."""
    name, source = spec.taskset, spec.source
    if not name.startswith(PREFIX) and inspect.isclass(installed := _registered(name)):
        name, source = f"{PREFIX}{name}:{installed.__name__}", Path(inspect.getfile(installed))
    elif not name.startswith(PREFIX):
        if source:
            raise BadInput(f"source is for a taskset of one's own, and not for {name}")
        return load_taskset(name, spec.options)
    if source is None:
        raise BadInput(f"{name} is a taskset of someone's own. Name its file, as in: evalplane run ./NAME.py")
    from evalplane.grading.authored.taskset import PlannedTaskset

    return PlannedTaskset(name, source, spec.options, spec.dataset, spec.num_tasks, cache)


def locate(word: str, folder: Path) -> tuple[str, Path | None]:
    """The name and the file of `FILE.py[:CLASS]` or `MODULE[:CLASS]`. Any other word is a name already."""
    if word.startswith(PREFIX) or word in taskset_names() or not (found := _OWN.fullmatch(word)):
        return word, None
    place, suffix = found["place"], f":{found['class']}" if found["class"] else ""
    if place.endswith(".py") or "/" in place:
        path = (folder / os.path.expanduser(place)).absolute()
        path = path / "__init__.py" if os.path.isdir(path) else path
    elif not (suffix or "." in place or (folder / f"{place}.py").exists() or (folder / place / "__init__.py").exists()):
        return word, None  # A mistyped name must not import some installed module.
    elif not (path := _module_file(place, folder)):
        return word, None
    name = path.parent.name if path.stem == "__init__" else path.stem
    return PREFIX + re.sub(r"[^\w.-]", "_", name) + suffix, path


def taskset_summary(name: str) -> str:
    own = _SUMMARIES.get(name) or _registered(name).__doc__
    return inspect.cleandoc(own or "").partition("\n")[0]


def _module_file(module: str, folder: Path) -> Any:
    """Finds a module's file without importing its parent packages."""
    search, origin = [str(folder.absolute()), *sys.path], None
    for part in module.split("."):
        if not (part.isidentifier() and (spec := PathFinder.find_spec(part, search))):
            return None
        search, origin = list(spec.submodule_search_locations or ()), spec.origin
    return Path(origin) if origin and origin.endswith(".py") else None


@cache
def _registered(name: str) -> Any:
    known = entry_points(group=_GROUP)
    if name not in known.names:
        close = difflib.get_close_matches(name.lower(), known.names, n=1)
        hint = f"Did you mean {close[0]}?" if close else f"The tasksets are {', '.join(taskset_names())}."
        raise BadInput(f"there is no taskset {name!r}. {hint}")
    return known[name].load()
