"""Keeps the box's other modules in memory, for jobs that import them and cannot read our files."""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Finder:
    def __init__(self, sources: dict[str, bytes]) -> None:
        self._sources = sources

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        loader: Any = self
        return ModuleSpec(name, loader, is_package=name.count(".") == 1) if name in self._sources else None

    def create_module(self, _: ModuleSpec) -> None:
        return None

    def get_source(self, name: str) -> str:
        return self._sources[name].decode()

    def exec_module(self, module: ModuleType) -> None:
        exec(compile(self._sources[module.__name__], module.__name__, "exec", dont_inherit=True), vars(module))


def keep_modules() -> None:
    root, sources = os.path.dirname(os.path.dirname(__file__)), {}
    for folder in os.listdir(root):
        for file in () if folder.endswith(".py") else os.listdir(f"{root}/{folder}"):
            name = f"standalone.{folder}.{file[:-3]}".removesuffix(".__init__")
            if name not in sys.modules:
                with open(f"{root}/{folder}/{file}", "rb") as source:
                    sources[name] = source.read()
    finder: Any = _Finder(sources)
    sys.meta_path.insert(0, finder)
