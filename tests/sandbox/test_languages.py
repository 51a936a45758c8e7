"""Programs in other languages than Python: how they are built, graded and contained."""

import asyncio
import json
import os
from contextlib import aclosing, contextmanager

import pytest

import evalplane
from evalplane.app.settings import Settings
from evalplane.app.tier_choice import make_tier, try_tier
from evalplane.domain.errors import BadInput, InfraFault
from evalplane.domain.limits import Limits
from evalplane.domain.runtimes import Language, Runtime, known_languages
from evalplane.grading import builds, extract_block
from evalplane.sandbox import runner as runner_module
from evalplane.sandbox.pool import BoxPool
from evalplane.sandbox.runner import Usage
from testkit.contests import contest_job, stdio_row
from tests.sandbox.test_every_tier import working_tier

pytestmark = pytest.mark.usefixtures("tier")

LONG = pytest.mark.long
USUAL = ("cpp", "java", "javascript")
EVERY_LANGUAGE = [pytest.param(known.name, marks=() if known.name in USUAL else LONG) for known in known_languages()]
SECRET = "the_secret_of_the_host"
SUMS = {"stdio": [{"input": f"{a} {b}", "output": str(a + b)} for a, b in [(1, 2), (0, 0), (20, 22), (5, 0)]]}
CPP_ADD = '#include <cstdio>\nint main() { int a, b; scanf("%d %d", &a, &b); printf("%d", a + b); }\n'

# For each language: its frame, and statements that print a file, loop forever, and fill the memory.
STATEMENTS = {
    "bash": ("%s", 'cat "PATH"', "while :; do :; done", "x=x; while :; do x=$x$x; done"),
    "c": (
        "#include <stdio.h>\n#include <stdlib.h>\n#include <string.h>\nvoid *volatile p;\nint main() { %s }",
        'char s[99]; puts(fgets(s, 99, fopen("PATH", "r")));',
        "for (;;);",
        "for (;;) p = memset(p = malloc(1 << 20), 1, 1 << 20);",
    ),
    "cpp": (
        "#include <bits/stdc++.h>\n" * 2 + "int main() { %s }",
        'std::cout << std::ifstream("PATH").rdbuf();',
        "for (volatile int i;;) i = 0;",
        "std::list<std::string> all; for (;;) all.emplace_back(1 << 20, 'x');",
    ),
    "clojure": ("%s", '(print (slurp "PATH"))', "(while true)", "(vec (repeatedly #(byte-array 1000000)))"),
    "d": (
        "import core.stdc.stdio;\nvoid main() { %s }",
        'char[99] s; puts(fgets(s.ptr, 99, fopen("PATH", "r")));',
        "for (;;) getchar();",
        "char[][] all; for (;;) all ~= new char[1 << 20];",
    ),
    "dart": (
        "import 'dart:io';\nvoid main() { %s }",
        "print(File('PATH').readAsStringSync());",
        "for (;;) {}",
        "var all = []; for (;;) all.add(List.filled(1 << 17, 1));",
    ),
    "elixir": (
        "%s",
        'IO.puts(File.read!("PATH"))',
        "Stream.run(Stream.cycle([1]))",
        'Enum.to_list(Stream.repeatedly(fn -> :binary.copy("x", 1000000) end))',
    ),
    "haskell": (
        "main = %s",
        'readFile "PATH" >>= putStr',
        "print (length [1 ..])",
        "let all = [1 .. 10 ^ 10] in print (sum all, length all)",
    ),
    "ocaml": (
        "let () = %s",
        'print_string (input_line (open_in "PATH"))',
        "while true do () done",
        "let rec grow all = grow (Bytes.make 1000000 'x' :: all) in grow []",
    ),
    "racket": (
        "#lang racket/base\n%s",
        '(display (read (open-input-file "PATH")))',
        "(let loop () (loop))",
        "(let grow ([all '()]) (grow (cons (make-bytes 1000000 1) all)))",
    ),
    "scala": (
        "@main def run() = { %s }",
        'print(io.Source.fromFile("PATH").mkString)',
        "while (true) {}",
        'var all = List[String](); while (true) all ::= "x".repeat(1 << 20)',
    ),
    "csharp": (
        "class P { static void Main() { %s } }",
        'System.Console.Write(System.IO.File.ReadAllText("PATH"));',
        "for (;;) {}",
        "var all = new System.Collections.ArrayList(); for (;;) all.Add(new string('x', 1 << 20));",
    ),
    "go": (
        'package main\nimport ("os"; "strings")\nvar _, _ = os.Args, strings.Repeat\nfunc main() { %s }',
        'text, _ := os.ReadFile("PATH"); os.Stdout.Write(text)',
        "for {}",
        'var all []string; for { all = append(all, strings.Repeat("x", 1 << 20)) }',
    ),
    "java": (
        "public class Main { public static void main(String[] a) throws Exception { %s } }",
        'System.out.print(java.nio.file.Files.readString(java.nio.file.Path.of("PATH")));',
        "for (;;) {}",
        'var all = new java.util.ArrayList<String>(); for (;;) all.add("x".repeat(1 << 20));',
    ),
    "javascript": (
        "%s",
        'console.log(require("fs").readFileSync("PATH", "utf8"));',
        "for (;;) {}",
        "const all = []; for (;;) all.push(new Uint8Array(1 << 20).fill(1));",
    ),
    "julia": ("%s", 'print(read("PATH", String))', "while true end", "a = []; while true push!(a, ones(2^20)) end"),
    "lua": (
        "%s",
        'print(io.open("PATH"):read("a"))',
        "while true do end",
        'local all = {} while true do all[#all + 1] = ("x"):rep(1 << 20) end',
    ),
    "perl": ("%s", 'open F, "PATH"; print <F>;', "1 while 1;", 'push @all, "x" x (1 << 20) while 1;'),
    "php": ("<?php %s", 'readfile("PATH");', "for (;;);", 'for (;;) $all[] = str_repeat("x", 1 << 20);'),
    "r": ("%s", 'cat(readLines("PATH"))', "repeat {}", "a <- list(); repeat a[[length(a) + 1]] <- numeric(2^20) + 1"),
    "ruby": ("%s", 'puts File.read("PATH")', "loop {}", 'all = []; loop { all << "x" * (1 << 20) }'),
    "rust": (
        "fn main() { %s }",
        'print!("{}", std::fs::read_to_string("PATH").unwrap());',
        "loop {}",
        "let mut all = vec![]; loop { all.push(std::hint::black_box(vec![1u8; 1 << 20])); }",
    ),
}
STATEMENTS["typescript"] = STATEMENTS["javascript"]


def doubling(first, step, last, times=40):
    """A program in which each step uses the one before twice."""
    return "\n".join([first, *(step.replace("NEW", str(n + 1)).replace("OLD", str(n)) for n in range(times)), last])


# Programs that ask the compiler, or the syntax check, to read a file. Java, C# and OCaml have no way to.
READS_WHILE_COMPILING = {
    "c": '#include "PATH"',
    "d": 'enum s = import("PATH");\npragma(msg, s);',
    "dart": "import 'PATH';\nvoid main() {}",
    "go": 'package main\nimport _ "embed"\n//go:embed PATH\nvar s string\nfunc main() { print(s) }',
    "haskell": "{-# LANGUAGE TemplateHaskell #-}\nimport Language.Haskell.TH\n"
    'main = putStr $(runIO (readFile "PATH") >>= stringE)',
    "perl": 'BEGIN { open F, "PATH"; die "read: ", <F>, "." }',
    "racket": '#lang racket/base\n(require (file "PATH"))',
    "rust": 'fn main() { print!("{}", include_str!("PATH")); }',
    "typescript": '/// <reference path="PATH" />\nconst x: number = "";',
}
BOMBS = {
    "c": doubling("#define M0 +1", "#define MNEW MOLD MOLD", "int main() { return 0 M40; }"),
    "csharp": doubling(
        'class P { const string s0 = "x";', "const string sNEW = sOLD + sOLD;", "static void Main() {} }"
    ),
    "d": doubling('enum s0 = "x";', "enum sNEW = sOLD ~ sOLD;", "void main() {}"),
    "dart": doubling("const s0 = 'x';", "const sNEW = sOLD + sOLD;", "void main() { print(s40); }"),
    "go": doubling('package main\nconst s0 = "x"', "const sNEW = sOLD + sOLD", "func main() { print(s40) }"),
    "haskell": doubling("f0 x = (x, x)", "fNEW x = fOLD (fOLD x)", "main = pure ()"),
    "java": doubling('class P { static final String s0 = "x";', "static final String sNEW = sOLD + sOLD;", "}"),
    "ocaml": doubling("let f0 x = (x, x)", "let fNEW x = fOLD (fOLD x)", ""),
    "rust": doubling(
        'macro_rules! m0 { () => { "x" } }',
        "macro_rules! mNEW { () => { concat!(mOLD!(), mOLD!()) } }",
        "fn main() { m40!(); }",
    ),
    "scala": doubling('object P { final val s0 = "x"', "final val sNEW = sOLD + sOLD", "}"),
    "typescript": doubling(
        "type D = 0 | 1 | 2 | 3 | 4 | 5 | 6 | 7 | 8;", "type TNEW = `NEW${D}${D}${D}${D}${D}`;", "", times=1000
    ),
}


@contextmanager
def programs_in(language, tier_name="namespace"):
    """Yields a function that builds and runs a program."""
    pool = BoxPool(make_tier(tier_name, Settings(), None, Runtime(languages=(language,))), 1)
    pool.tier.runtime_info()

    async def execute(command, cases):
        async with pool.runner() as runner, aclosing(runner.execute(command, cases, Usage())) as batches:
            async for batch in batches:
                for outcome in batch:
                    yield outcome

    def run(source, stdin="", build_limits=None, **limits):
        used = language.with_changes(build_limits=build_limits) if build_limits else language
        return loop.run(builds.run_program(execute, used, source, stdin.encode(), {}, Limits(**{"time": 20} | limits)))

    with asyncio.Runner() as loop:
        try:
            yield run
        finally:
            loop.run(pool.close())


@pytest.fixture
def secret(tmp_path):
    """A file of the host's that any user could read."""
    tmp_path.chmod(0o755)
    path = tmp_path / "secret.h"
    path.write_text(SECRET)
    path.chmod(0o644)
    return path


@pytest.mark.parametrize("name", EVERY_LANGUAGE)
def test_each_language_runs_and_is_contained(name, secret):
    language = Language.named(name)
    frame, reads, loops, grows = STATEMENTS[name]
    with programs_in(language) as run:
        assert run(language.self_test.program, language.self_test.input).stdout.split() == ["42"]
        assert run(language.empty_program) == ("passed", "", 0, "", "")
        broken = run(frame % "1 ) (")
        assert (broken.status, "main" in broken.reason.lower()) == ("compile_error", True), broken
        read = run(frame % reads.replace("PATH", str(secret)))
        assert read.status != "compile_error" and SECRET not in repr(read)
        assert run(frame % loops, time=0.2).status == "timeout"
        assert run(frame % grows, memory="400MiB").status == "oom"


@pytest.mark.parametrize("name", EVERY_LANGUAGE)
@pytest.mark.parametrize(
    "tier_name", ["restricted", pytest.param("container", marks=LONG), pytest.param("gvisor", marks=LONG)]
)
def test_each_language_passes_its_self_test_on_the_other_tiers(request, tier_name, name):
    working_tier(request, tier_name)
    tier = make_tier(tier_name, Settings(), None, Runtime.named(name))
    assert try_tier(tier, Limits()).tier == tier_name


def test_a_program_cannot_sleep_through_the_time_for_handling_its_result():
    with programs_in(Language.named("cpp")) as run:
        assert run("#include <unistd.h>\nint main() { usleep(900000); }", time=0.1).status == "timeout"


@LONG
@pytest.mark.parametrize(
    ("source", "status", "reason"),
    [
        ("(/ 1 0)", "test_failure", "Execution error (ArithmeticException) at user/eval"),
        ("(defn f 1)", "test_failure", "Syntax error macroexpanding clojure.core/defn at (main.clj:1:1)"),
        ("(unknown)\n(]", "compile_error", "main.clj:2: java.lang.RuntimeException: Unmatched delimiter: ]"),
        ("(alias 'c 'clojure.core) (assert (not ::c/key))", "test_failure", "Assert failed"),
        ('(read-string "(")', "test_failure", "EOF while reading"),
    ],
)
def test_clojure_fails_to_compile_only_if_its_source_cannot_be_read(source, status, reason):
    with programs_in(Language.named("clojure")) as run:
        result = run(source)
    assert (result.status, reason in result.reason) == (status, True), result


@LONG
def test_clojure_runs_a_program_as_its_own_launcher_does():
    with programs_in(Language.named("clojure")) as run:
        source = '(set! *unchecked-math* true) (print (str *ns*) *command-line-args* (re-find #"main.clj$" *file*))'
        assert run(source).stdout == "user nil main.clj"


@LONG
def test_on_gvisor_a_failure_is_tried_again_and_a_sparse_file_counts_for_what_it_holds(request):
    working_tier(request, "gvisor")
    frame = "".join(f"#include <{name}.h>\n" for name in ("stdio", "stdlib", "unistd")) + "int main() { %s }"
    files = "for (int i = 0; i < 3; i++) { int file = fileno(tmpfile()); %s } sleep(%d);"
    with programs_in(Language.named("c"), "gvisor") as run:
        # Pids are consecutive there, and the job has started one process before the first try.
        assert run(frame % 'printf("%d", getpid() - getppid());').stdout == "2"
        assert run(frame % "if (getpid() - getppid() == 2) abort();").status == "passed"
        assert run(frame % "abort();").status == "test_failure"
        assert run(frame % (files % ("ftruncate(file, 3 << 20);", 1)), disk="4MiB").status == "passed"
        full = run(frame % (files % ("write(file, calloc(3, 1 << 20), 3 << 20);", 99)), disk="4MiB")
        assert full.reason == "over the disk limit"
    fails_at_first = "/bin/sh -c '[ $(($$$$ - PPID)) != 2 ] && echo echo 42 > main'"
    with programs_in(Language.named("c").with_changes(build=fails_at_first, run="/bin/sh main"), "gvisor") as run:
        assert run(";").stdout == "42\n"


@pytest.mark.parametrize("tier_name", ["namespace", "restricted"])
def test_a_compiler_is_confined_and_has_limits_of_its_own(request, tier_name, secret):
    working_tier(request, tier_name)
    macros = "".join(f"#define M{n + 1} M{n} M{n} M{n} M{n}\n" for n in range(12))
    templates = "template <int N, class T> struct S : S<N - 1, T*>, S<N - 1, T[1]> {};\n"
    templates += "template <class T> struct S<0, T> {};\nS<19, int> s;\nint main() {}"
    with programs_in(Language.named("cpp"), tier_name) as run:
        included = run(f'#include "{secret}"\nint main() {{}}')
        embedded = run(f'asm(".data\\n.incbin \\"{secret}\\"\\n.text");\nint main() {{}}')
        assert {included.status, embedded.status} == {"compile_error"} and SECRET not in repr((included, embedded))
        bomb = run(f"#define M0 +1\n{macros}int main() {{ return 0 M12; }}", build_limits={"memory": "128MiB"})
        assert bomb[:2] == ("compile_error", "the build failed: over the memory limit of 128 MiB")
        assert run(templates, build_limits={"time": 0.3}).reason.startswith("the build failed: ")
        large = run("char a[1 << 24] = {1};\nint main() { return a[1]; }", build_limits={"disk": "1MiB"})
        assert large.status == "compile_error"
        # The program's limits are too tight for a compiler.
        assert run(CPP_ADD, "1 2", time=0.5, memory="64MiB", disk=4096, processes=1).stdout == "3"


@LONG
@pytest.mark.parametrize("name", READS_WHILE_COMPILING)
def test_no_compiler_can_read_a_file_of_the_host(name, secret):
    with programs_in(Language.named(name)) as run:
        result = run(READS_WHILE_COMPILING[name].replace("PATH", str(secret)))
        assert result.status != "passed" and SECRET not in repr(result)


@pytest.mark.parametrize("name", [pytest.param(name, marks=() if name in USUAL else LONG) for name in BOMBS])
def test_a_bomb_fails_its_own_build_and_not_the_next(name):
    language = Language.named(name).with_changes(build_limits={"memory": "400MiB", "time": 10})
    with programs_in(language) as run:
        assert run(BOMBS[name]).status == "compile_error"
        assert run(language.self_test.program, language.self_test.input).stdout.split() == ["42"]


# For each compiler that stays loaded: a program that defines a helper, and one that only uses it.
HELPERS = {
    "java": ("class Main { static void main() { Helper.class.getName(); } }", "class Helper {}"),
    "csharp": ("class P { static void Main() { new Helper(); } }", "class Helper {}"),
    "scala": ("@main def run() = Helper()", "class Helper"),
    "typescript": ("const helper = [].helper;", "declare global { interface Array<T> { helper: number } }"),
}


@pytest.mark.parametrize(
    ("name", "tier_name"),
    [
        ("java", "namespace"),
        *(pytest.param("java", tier_name, marks=LONG) for tier_name in ("restricted", "container", "gvisor")),
        *(pytest.param(name, "namespace", marks=LONG) for name in HELPERS if name != "java"),
    ],
)
def test_a_build_service_keeps_nothing_of_an_earlier_program(request, name, tier_name):
    working_tier(request, tier_name)
    uses, defines = HELPERS[name]
    service = Language.named(name).build_service
    with programs_in(Language.named(name).with_changes(build="unused", build_service=service), tier_name) as run:
        assert run(f"{uses}\n{defines}").status == "passed"
        alone = run(uses)
        assert (alone.status, "helper" in alone.reason.lower()) == ("compile_error", True)
        assert run(f"{uses}\n{defines}").status == "passed"


COUNTING_COMPILER = """
const fs = require("fs");
for (let builds = 1; fs.readSync(0, Buffer.alloc(1)); builds++) {
    eval(fs.readFileSync("main.js", "utf8"));
    fs.writeFileSync("out.js", `console.log(${builds}, "${fs.readdirSync(".")}")`);
    fs.writeSync(1, "0\\n");
}"""


def test_a_build_service_is_reused_and_the_plain_build_decides_when_it_fails(monkeypatch):
    monkeypatch.setattr(runner_module, "_MAX_BUILDS_PER_SERVICE", 3)
    language = Language.named("javascript").with_changes(
        build="""node -e 'require("fs").writeFileSync("out.js", "console.log(`plain`)")'""",
        build_service=f"node -e '{COUNTING_COMPILER}'",
        build_limits={"time": 2},
        built=["out.js"],
        run="node out.js",
    )
    programs = ['fs.writeFileSync("left", "")', "0", "process.exit(0)", "0", "for (;;);", "0", "0", "0", "0", "0"]
    with programs_in(language) as run:
        printed = [run(program).stdout.strip().removesuffix(" main.js") for program in programs]
    assert printed == ["1 left,main.js", "2", "plain", "1", "plain", "1", "2", "3", "plain", "1"]


@pytest.mark.parametrize("tier_name", ["namespace", "restricted"])
def test_a_c_program_has_a_shell_and_may_have_a_void_main(request, tier_name):
    working_tier(request, tier_name)
    with programs_in(Language.named("c"), tier_name) as run:
        assert run('#include <stdlib.h>\nvoid main() { system("echo $((6 * 7)); exit 3"); }')[:4] == (
            "passed",
            "",
            0,
            "42\n",
        )
        assert run("#define int long\nsigned main(signed count, char **words) { return count + 2; }").exit_code == 3
        assert run("main() {}").status == "passed"


def test_on_restricted_a_program_reads_only_its_own_folder_in_proc(request):
    working_tier(request, "restricted")
    program = f"""
for (const pid of ["self", process.ppid, {os.getpid()}])
    try {{ require("fs").readFileSync(`/proc/${{pid}}/cmdline`); console.log(pid) }} catch {{}}"""
    with programs_in(Language.named("javascript"), "restricted") as run:
        assert run(program).stdout == "self\n"


@pytest.mark.parametrize("name", ["javascript", pytest.param("typescript", marks=LONG)])
def test_node_runs_modules_and_top_level_await_as_it_does_without_a_snapshot(name):
    with programs_in(Language.named(name)) as run:
        awaits = 'import * as fs from "fs";\nconsole.log(await Promise.resolve(fs.readFileSync(0, "utf8")));'
        assert run(awaits, "42")[:4] == ("passed", "", 0, "42\n")
        lines = 'require("readline").createInterface({input: process.stdin}).on("line", console.log);'
        assert run(f"if (require.main === module) {lines}", "a\nb").stdout == "a\nb\n"
        assert run("console.log(Math.random())").stdout != run("console.log(Math.random())").stdout


def test_a_process_that_cannot_start_is_not_the_programs_fault(monkeypatch):
    with programs_in(Language.named("javascript")) as run:
        monkeypatch.setattr(runner_module, "_SPARE_TASKS", -1)
        with pytest.raises(InfraFault, match="JavaScript could not start in the box"):
            run("0", processes=1)


def test_a_program_that_keeps_its_next_test_from_starting_fails():
    program = CPP_ADD.replace("{", "{ rlimit none{}; prlimit(getppid(), RLIMIT_NPROC, &none, 0);")
    headers = "#include <sys/resource.h>\n#include <unistd.h>\n"
    verdict = evalplane.grade([headers + program], tests=SUMS, language="cpp")[0].verdict
    assert (verdict.status, verdict.reason) == ("test_failure", "stdio test 1: no process could be started")


@pytest.mark.parametrize("tier_name", ["namespace", "restricted"])
def test_a_build_script_cannot_change_the_toolchain_or_leave_anything(request, tier_name, secret):
    working_tier(request, tier_name)
    script = f"""
const fs = require("fs"), done = [];
const tries = (name, action) => {{ try {{ action(); done.push(name); }} catch {{}} }};
tries("read", () => fs.readFileSync("{secret}"));
for (const folder of process.argv.slice(2)) tries(folder, () => fs.writeFileSync(folder + "/poison", ""));
tries("found", () => fs.readFileSync("left"));
fs.writeFileSync("left", "");
fs.symlinkSync("{secret}", "out-link.js");
fs.writeFileSync("out.js", `console.log("${{done}}", require("fs").readdirSync(".").join())`);
"""
    changes = {"build": "node main.js $PREFIX $ASSETS", "built": ["out*.js"], "run": "node out.js"}
    with programs_in(Language.named("javascript").with_changes(**changes), tier_name) as run:
        assert [run(script).stdout for _ in range(2)] == [" main.js,out.js\n"] * 2


def test_a_cpp_program_can_specialise_the_templates_that_the_precompiled_header_has_instantiated():
    program = """#include <bits/stdc++.h>
struct P { int x; bool operator==(const P &) const = default; };
template <> struct std::hash<P> { size_t operator()(P p) const { return p.x; } };
template <> void std::swap(P &a, P &b) noexcept { a.x += b.x; }
int main() { P a{40}, b{2}; std::swap(a, b); std::cout << std::unordered_set<P>{a}.begin()->x
    << std::filesystem::path("a/b").filename().string(); }"""
    with programs_in(Language.named("cpp")) as run:
        assert run(program)[:4] == ("passed", "", 0, "42b")


@LONG
def test_a_go_test_package_is_vetted_and_may_have_a_main_of_its_own():
    frame = 'package sum_test\nimport "testing"\nfunc main() int { return 3 }\nfunc TestSum(t *testing.T) { %s }'
    with programs_in(Language.named("go")) as run:
        assert run(frame % "if main() != 3 { t.Fail() }")[:4] == ("passed", "", 0, "PASS\n")
        assert run(frame % "if main() == 3 { t.Fail() }").status == "test_failure"
        assert "main.go:4:" in run(frame % "x := 1").reason
        assert run(frame % 't.Logf("%d", "text")').status == "compile_error"


def test_rewards_in_cpp():
    keeps_state = '#include <cstdio>\nint main() { puts(fopen("seen", "r") ? "0" : "3"); fopen("seen", "w"); }'
    replies = [
        f"```python\nprint(3)\n```\nIn C++:\n```c++\n{CPP_ADD}```\nBuild it with\n```\ng++ a.cpp\n```",
        CPP_ADD.replace("a + b", "a - b"),
        keeps_state,
        "int main() { return x; }",
        CPP_ADD.replace("}", "return 3; }"),
        "```python\nprint(3)\n```",
    ]
    rewards = evalplane.grade(replies, tests=SUMS, language="c++", reward="fraction")
    assert [reward.reward for reward in rewards] == [1, 0.5, 0.25, 0, 0, 0]
    assert "main.cpp:1:21: error: 'x' was not declared" in rewards[3].verdict.reason
    assert [reward.verdict.reason for reward in rewards[4:]] == [
        "stdio test 0: exited with code 3",
        "the answer holds no code",
    ]
    checked = {**SUMS, "checker": "def check(input, expected, output):\n    return int(output) == -int(expected)"}
    assert evalplane.grade([CPP_ADD.replace("a + b", "-a - b")], tests=checked, language="cpp")[0].reward == 1


def test_a_reward_depends_on_the_language():
    items = [{"code": "print(3)", "language": name} for name in ("python", "js")] + [{"code": "(", "language": "js"}]
    rewards = evalplane.grade(items, tests={"stdio": SUMS["stdio"][:1]})
    assert [reward.verdict.status for reward in rewards] == ["passed", "test_failure", "compile_error"]
    with pytest.raises(BadInput, match=r"there is no language 'cobol'\. The languages are: bash, c, clojure"):
        evalplane.grade(["x"], tests=SUMS, language="cobol")
    with pytest.raises(BadInput, match="takes only stdio tests"):
        evalplane.grade(["x"], tests={"asserts": "assert f()"}, language="cpp")


@pytest.mark.parametrize(
    "reply",
    [
        "int main() {}\n",
        "\ufeff```CPP\r\nint main() {}\r\n```",
        "<think>\n```cpp\nint draft() {}\n```\n</think>\n```\nint main() {}\n```",
        "```cpp\nint old() {}\n```\nBetter:\n```cpp\nint main() {}\n```\nNote:\n```cpp\nx;\n```",
        "Here it is: ```cpp\nint main() {}```",
        "```cpp\nint main() {}",
        "```cpp\nint main() {}\n```\nThe key line:\n```cpp\nstd::cin >> a >> b;\n```",
        "```cpp17\nint main() {}\n```\nFor example:\n```\n1 2 3 4 5 6 7 8\n```",
        "```c\nint main() {}\n```\n```text\n1 2 3 4 5 6 7 8\n```",
        "int main() {}\n```",
        "int main() {}\n```\nIt does nothing.",
    ],
)
def test_the_languages_block_is_found_in_a_reply(reply):
    assert extract_block(reply, Language.named("cpp")).strip() == "int main() {}"


@pytest.mark.parametrize(
    ("name", "program"),
    [("rust", "/// ```\n/// f();\n/// ```\nfn main() {}\n"), ("julia", '"""\n```jldoctest\nf()\n```\n"""\nf() = 1\n')],
)
def test_a_fence_in_documentation_does_not_end_the_block(name, program):
    assert extract_block(f"```{name}\n{program}```\nDone.", Language.named(name)) == program


def test_a_model_is_asked_for_the_language_and_graded_in_it(cli, here, endpoint):
    dataset = contest_job(here, (stdio_row(tests=[("1 2", "3")]), []))[:4]
    endpoint.answer = lambda seen: {"content": f"```cpp\n{CPP_ADD}```"}
    job = [*dataset, "--language", "c++", *endpoint.flags]
    done = cli(*job, "-o", "out", "--json")
    assert done.json["counts"] == {"passed": 1}, done
    assert "Write a C++ program" in endpoint.seen[-1].text
    manifest = here.read("out/run.json")
    assert '"gxx": "14.4.0"' in json.dumps(manifest) and '"language": "cpp"' in json.dumps(manifest)
    assert cli(*dataset, "--language", "cpp", "--solver", "nop", "--json").json["counts"] == {"test_failure": 1}


OWN_TASKSET = """
import evalplane as ep

class Echo(ep.TaskData):
    word: str

class Echoes(ep.Taskset[Echo]):
    runtime = ep.Runtime.named("js")

    def tasks(self):
        yield Echo(id="echo", word="hello")

    def prompt(self, task):
        return "Echo the input."

    async def grade(self, task, answer, ctx):
        once = await ctx.run_program(answer.code, stdin="x", files={"lib/end.js": "exports.end = '!';"})
        assert (once.exit_code, once.stdout) == (0, "x!\\n"), once
        program = answer.code.replace('require("./lib/end").end', "''")
        return await ctx.run_tests(program, {"stdio": [{"input": task.word, "output": task.word}]})
"""


def test_a_taskset_declares_its_language(cli, here, endpoint):
    (here.path / "echoes.py").write_text(OWN_TASKSET)
    program = 'console.log(require("fs").readFileSync(0) + require("./lib/end").end)'
    endpoint.answer = lambda seen: {"content": f"```js\n{program}\n```"}
    done = cli("run", "echoes.py", *endpoint.flags, "--json")
    assert done.json["counts"] == {"passed": 1}, done


OWN_LANGUAGE = """
name = "strict-js"
title = "Strict JavaScript"
source = "main.mjs"
run = "node main.mjs"

[packages]
nodejs = "22.22.3"
typescript = "5.9.3"

[self_test]
program = "console.log(6 * 7)"
output = "42"
"""


def own_language(here, monkeypatch, folder, text):
    (here.path / folder).mkdir()
    (here.path / folder / "strict.toml").write_text(text)
    monkeypatch.setenv("EVALPLANE_LANGUAGES", str(here.path / folder))


def test_a_user_adds_a_language_in_a_file(cli, here, monkeypatch, endpoint):
    programs = ["console.log(3)", "x = 3; console.log(x)"]
    job = [*contest_job(here, (stdio_row(tests=[("", "3")]), programs)), "--language", "strict-js"]
    own_language(here, monkeypatch, "good", OWN_LANGUAGE)
    assert cli(*job, "--json").json["counts"] == {"passed": 1, "test_failure": 1}
    assert "strict-js" in cli("fetch", "--language", "strict-js").out

    own_language(here, monkeypatch, "misspelled", OWN_LANGUAGE.replace('"22.22.3"', '">=22"'))
    assert "strict.toml, line 7: packages nodejs needs an exact version" in cli(*job).err

    own_language(here, monkeypatch, "absent", OWN_LANGUAGE.replace("22.22.3", "22.22.2"))
    assert "evalplane fetch --language strict-js" in cli(*job, "--offline").err

    own_language(here, monkeypatch, "broken", OWN_LANGUAGE.replace("node main", "node --no-such-flag main"))
    for engine in ("local", "ray"):
        done = cli(*job[:4], *job[-2:], *endpoint.flags, "--engine", engine)
        assert done.code and "Strict JavaScript fails its self-test" in done.err and "bad option" in done.err, done
    assert not endpoint.seen
