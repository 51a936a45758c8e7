"""How MultiPL-E lays out a program in each language, and how it is built and shown to have run to its end."""

import re
from dataclasses import dataclass
from functools import cache

from evalplane.adapters.multipl_e.libraries import with_javatuples, with_luaunit
from evalplane.grading import BadInput, Language, shorten

DEFAULT_SECONDS = 15.0


@dataclass(frozen=True)
class Layout:
    name: str  # upstream's, which is also a name or an alias of the language
    stop_tokens: tuple[str, ...]  # for a copy of the dataset that lacks them
    print_line: str  # a statement that prints %s on a line of its own
    end: str = r"\Z"  # matches in the tests where the last of them has passed
    # Where the tests start by closing the answer's function: an open function, to follow a complete answer.
    opener: str = ""
    seconds: float = DEFAULT_SECONDS  # upstream's limit for running a program

    def with_marker(self, tests: str, marker: str) -> str:
        """Raises ValueError if the tests do not end as upstream's do."""
        end = re.search(self.end, tests)
        if not end:
            raise ValueError(f"the tests do not end as MultiPL-E's {self.name} tests do")
        tests = f"{tests[: end.start()]}\n{self.print_line % marker}\n{tests[end.start() :]}"
        if self.name == "cpp":  # The answer may have turned assertions off.
            return tests.replace("int main() {", "#undef NDEBUG\n#include <assert.h>\nint main() {", 1)
        return tests


_LAST_BRACE, _LAST_TWO_BRACES = r"\}\s*\Z", r"\}\s*\}\s*\Z"
_METHOD_END, _OPEN_METHOD = ("\n    }\n",), "    static void unused_() {"
_JS_STOPS, _JS_PRINT = ("\nfunction ", "\n/*", "\n//"), r'console.log("\n%s");'

LAYOUTS = {
    layout.name: layout
    for layout in (
        Layout("cpp", ("\n}",), r'::puts("\n%s");', _LAST_BRACE, "void unused_() {"),
        Layout("cs", _METHOD_END, r'System.Console.WriteLine("\n%s");', _LAST_TWO_BRACES, _OPEN_METHOD, seconds=5),
        Layout("go", ("\nfunc", "struct", "\n// "), r'if !t.Failed() { fmt.Println("\n%s") }', _LAST_BRACE, seconds=30),
        Layout("java", _METHOD_END, r'System.out.println("\n%s");', _LAST_TWO_BRACES, _OPEN_METHOD),
        Layout("jl", ("\nfunction", "\nmacro", "\n\n"), r'Base.println("\n%s")', seconds=5),
        Layout("js", (*_JS_STOPS, "\nconsole.log"), _JS_PRINT, seconds=5),
        Layout("lua", ("\nlocal", "\nfunction", "\n--", "\n\n"), r'io.stdout:write("\n%s\n")', r"end\s+os\.exit\("),
        Layout("php", ("\nfunction", "\n?>", "\n//", "\n#"), r'echo "\n%s\n";'),
        Layout("pl", ("\nsub", "\n#", "\n\n"), r'print STDOUT "\n%s\n";'),
        Layout("r", ("\n#", "\n```"), r'base::cat("\n%s\n")', seconds=5),
        Layout("rb", ("\nclass", "\ndef", "\n#", "\n\n"), r'STDOUT.puts "\n%s"', r"end\s+end\s*\Z", seconds=5),
        Layout("rs", ("\n}",), r'println!("\n%s");', _LAST_BRACE, "fn unused_() {", seconds=5),
        # Bash ignores `set -e` if the answer has ended inside a condition, so the tests' status is checked too.
        Layout("sh", ("\n}",), r"[[ $? = 0 ]] && builtin printf '\n%s\n'", opener="unused_() { :"),
        Layout("ts", (*_JS_STOPS, "\nclass"), _JS_PRINT),
    )
}
_OTHER_NAMES = {
    "c++": "cpp",
    "c#": "cs",
    "csharp": "cs",
    "go_test.go": "go",
    "golang": "go",
    "julia": "jl",
    "javascript": "js",
    "perl": "pl",
    "humaneval_to_r.py": "r",
    "ruby": "rb",
    "rust": "rs",
    "bash": "sh",
    "typescript": "ts",
}


def short_name(name: str) -> str:
    """Upstream's name of a language, whether or not it is offered."""
    name = name.strip().lower()
    return _OTHER_NAMES.get(name, name)


def offered_name(name: str) -> str:
    if short_name(name) not in LAYOUTS:
        raise ValueError(f"evalplane cannot run MultiPL-E in {shorten(name)!r}. It can in: {', '.join(LAYOUTS)}")
    return short_name(name)


@cache
def toolchain(name: str) -> Language:
    """The built-in language, with upstream's flags and the tests' libraries."""
    language = Language.named(name)

    def replaced(command: str, old: str, new: str) -> str:
        if old not in command:
            raise BadInput(f"multipl-e has to change {old.strip()!r} in {language.title}'s command, which lacks it")
        return command.replace(old, new)

    def with_build(old: str, new: str) -> Language:
        return language.with_changes(build=replaced("\n".join(language.build), old, new).split("\n"))

    match name:
        case "cpp":  # Every prompt includes this header, but only the first include can be a precompiled one.
            return with_build(" -std=gnu++20 -DONLINE_JUDGE -O2 ", " -std=c++17 -O0 -include bits/stdc++.h ")
        case "rs":  # Without optimisation, an integer overflow panics.
            return with_build(" --edition 2021 -O ", " ")
        case "ts":
            return with_build(" -- --node", "").with_changes(self_test={"program": "console.log(42)", "output": "42"})
        case "java":
            return with_javatuples(language.with_changes(run=replaced(language.run, "@main-class", "Problem")))
        case "lua":
            return with_luaunit(language)
    return language
