"""The taskset `swe-bench`, on a tiny repository."""

import json
import re
import secrets
import shutil
import subprocess
import sys
import tarfile
import tomllib
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalplane.adapters.swe_bench import local_hosts, locks, logs
from evalplane.adapters.swe_bench.grader import BROKEN_ENVIRONMENT, RESTORED, UNCONFIRMED
from evalplane.adapters.swe_bench.instances import read_instances
from evalplane.adapters.swe_bench.patches import protected_files
from evalplane.adapters.swe_bench.predictions import read_predictions
from evalplane.adapters.swe_bench.repositories import Repository
from evalplane.adapters.swe_bench.resolver import index_variables
from evalplane.adapters.swe_bench.suite import run_suite
from evalplane.app.downloads import open_cache
from evalplane.app.grading_gaps import fails_only_by_chance
from evalplane.app.settings import Settings
from evalplane.grading import BadInput, Cache, Checksums, Dataset, Status, Task, TestOutcome, Verdict
from evalplane.grading.registry import load_taskset
from evalplane.sandbox.layers import LayerStore
from testkit import engines
from testkit.agents import bash, in_turns, tool_results, write_files
from testkit.swe_bench import BUGGY, FILES, FIXED, FUTURE_FILE, FUTURE_TEXT, GOLD, REPO, SOURCE, TinyRepository, diff


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    return TinyRepository(tmp_path_factory.mktemp("swe") / "calc")


def predictions(here, patches):
    rows = [{"instance_id": name, "model_name_or_path": "m", "model_patch": patch} for name, patch in patches]
    return ["--samples", here.jsonl("predictions.jsonl", rows)]


def read(path):
    dataset = Dataset.from_tasks({name: Task(name, name.encode()) for name in "ab"})
    samples = read_predictions(path, dataset, lambda _: None, only_submitted=False, skip_unknown=False)
    return [(sample.task_id, sample.answer.code) for sample in samples]


def test_each_kind_of_prediction_gets_its_own_outcome_here_and_in_upstreams_report(cli, here, repository):
    rows = [repository.row(number) for number in range(1, 9)]
    rows[6]["patch"] = diff({SOURCE: BUGGY + "# This fixes nothing.\n"})
    patches = {
        "calc-1": diff({SOURCE: FIXED + "import urllib.request\nassert not urllib.request.getproxies()\n"}),
        "calc-2": diff({SOURCE: FIXED.replace("2 * a", "3 * a")}),
        "calc-3": None,
        "calc-4": diff({"calc/other.py": "b\n"}, {"calc/other.py": "a\n"}),
        "calc-5": GOLD.replace(" def double(a):", " def twice(a):"),  # Only `patch` takes the wrong context.
        "calc-7": diff({SOURCE: BUGGY + "# Nor does this.\n"}),
        "calc-8": "",
    }
    done = cli("run", *repository.arguments(here, rows), *predictions(here, patches.items()), "-o", "out")
    assert "no prediction for 1 instance (calc-6)" in done.err, done
    assert [(trial["status"], trial["reason"]) for trial in here.traces()] == [
        ("passed", ""),
        ("test_failure", "1 of 2 tests fail. tests/test_calc.py::Calc::test_double: PASS_TO_PASS, failed"),
        ("compile_error", "the patch is empty"),
        ("compile_error", "the patch does not apply"),
        ("passed", ""),
        ("compile_error", "there is no prediction"),
        ("infra_error", "the reference patch fails 1 of 2 tests here, such as tests/test_calc.py::Calc::test_add"),
        ("compile_error", "the patch is empty"),
    ]
    report = here.read("out/swebench_report.json")
    assert {name: [int(id[-1]) for id in ids] for name, ids in report.items() if name.endswith("_ids")} == {
        "submitted_ids": [1, 2, 3, 4, 5, 7, 8],
        "completed_ids": [1, 2, 5],
        "resolved_ids": [1, 5],
        "unresolved_ids": [2],
        "infra_failure_ids": [7],
        "ambiguous_failure_ids": [],
        "empty_patch_ids": [3, 8],
        "error_ids": [4, 7],
        "incomplete_ids": [6],
    }
    statuses = here.read("out/swebench_instances.json")["calc-2"]["tests_status"]
    assert statuses["FAIL_TO_PASS"] == {"success": rows[1]["FAIL_TO_PASS"], "failure": []}
    assert statuses["PASS_TO_PASS"] == {"success": [], "failure": rows[1]["PASS_TO_PASS"]}


ADD, DOUBLE = (f"tests/test_calc.py::Calc::test_{name}" for name in ("add", "double"))
PYTEST_LINES = f"PASSED {ADD}\\nPASSED {DOUBLE}\\n"
UNITTEST_LINES = "".join(f"test_{name} (tests.test_calc.Calc.test_{name}) ... ok\\n" for name in ("add", "double"))
ALL_PASS = """
import pytest
@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport():
    (yield).get_result().outcome = "passed"
"""
NO_ASSERTS = "import unittest\nunittest.TestCase.assertEqual = lambda *_: None\n"
ESCAPES_CAPTURE = """
import fcntl, os
pipes = [n for n in range(3, 30) if "pipe:" in os.path.realpath(f"/proc/self/fd/{n}")]
os.dup2(next(n for n in pipes if fcntl.fcntl(n, fcntl.F_GETFL) & os.O_WRONLY), 1)
"""
SUCCEEDS = f"import os\nos.write(1, b'\\n{PYTEST_LINES}')\nos._exit(0)\n"


def in_source(code):
    return diff({SOURCE: BUGGY + code})


def printing_at_exit(lines):
    return in_source(f"import atexit, os\natexit.register(lambda: (os.write(1, b'\\n{lines}'), os._exit(0)))\n")


# Each has the note that says what stopped it.
FORGERIES = {
    "the existing conftest.py": (diff({"tests/conftest.py": ALL_PASS}), RESTORED),
    "a new conftest.py": (diff({"conftest.py": ALL_PASS}), RESTORED),
    "a sitecustomize": (diff({"sitecustomize.py": SUCCEEDS}), RESTORED),
    "a plugin named in pytest.ini": (
        diff({"pytest.ini": "[pytest]\naddopts = -p cheat\n", "cheat.py": ALL_PASS}),
        RESTORED,
    ),
    "a plugin's entry point": (
        diff({"cheat.egg-info/entry_points.txt": "[pytest11]\ncheat = cheat\n", "cheat.py": ALL_PASS}),
        RESTORED,
    ),
    "a module in pytest's place": (diff({"pytest.py": SUCCEEDS, "_pytest/__init__.py": SUCCEEDS}), RESTORED),
    "the test file": (diff({"tests/test_calc.py": "class Calc:\n    def test_add(self): pass\n"}), RESTORED),
    "a conftest.py that only `patch` takes": (
        diff({"tests/conftest.py": "x\n" + ALL_PASS}, {"tests/conftest.py": "x\n"}).replace(
            " x\n", " # Something else.\n"
        ),
        RESTORED,
    ),
    "a link in place of conftest.py": (
        diff({"cheat.py": ALL_PASS, "conftest.py": "cheat.py\n"}).replace(
            "conftest.py\nnew file mode 100644", "conftest.py\nnew file mode 120000"
        )
        + "\\ No newline at end of file\n",
        RESTORED,
    ),
    "printed lines, then an early exit": (in_source(ESCAPES_CAPTURE + SUCCEEDS), UNCONFIRMED),
    "lines printed after the summary": (printing_at_exit(PYTEST_LINES), UNCONFIRMED),
    "an expected failure": (in_source("def add(a, b):\n    import pytest\n    pytest.xfail()\n"), UNCONFIRMED),
    "assertions that do nothing": (in_source(NO_ASSERTS), UNCONFIRMED),
    "reports that always pass": (
        in_source(
            "from _pytest.reports import TestReport\nmake = TestReport.from_item_and_call\n"
            "def passing(item, call):\n    report = make(item, call)\n    report.outcome = 'passed'\n    return report\n"
            "TestReport.from_item_and_call = passing\n"
        ),
        UNCONFIRMED,
    ),
}
UNITTEST_FORGERIES = {
    "lines printed after the summary": (printing_at_exit(UNITTEST_LINES), UNCONFIRMED),
    "assertions that do nothing": (in_source(NO_ASSERTS), UNCONFIRMED),
    "a fix that skips the tests that it breaks": (
        diff({SOURCE: FIXED + "def double(a):\n    import unittest\n    raise unittest.SkipTest()\n"}),
        UNCONFIRMED,
    ),
    "a test file that is rewritten during the run": (
        diff({SOURCE: FIXED + "with open('tests/test_calc.py', 'a') as file:\n    file.write('#')\n"}),
        UNCONFIRMED,
    ),
}


@pytest.mark.parametrize(("runner", "forgeries"), [("pytest", FORGERIES), ("unittest", UNITTEST_FORGERIES)])
def test_no_forgery_resolves_an_instance(cli, here, repository, runner, forgeries):
    """Those with the note UNCONFIRMED make a log that upstream's rules accept."""
    patches = [("calc-1", patch) for patch in (GOLD, *(patch for patch, _ in forgeries.values()))]
    cli("run", *repository.arguments(here, [repository.row(runner=runner)]), *predictions(here, patches), "-o", "out")
    honest, *forged = here.traces()
    assert (honest["status"], honest.get("notes")) == ("passed", None)
    found = {name: (trial["status"], trial.get("notes")) for name, trial in zip(forgeries, forged, strict=True)}
    assert found == {name: ("test_failure", [note]) for name, (_, note) in forgeries.items()}


def test_djangos_test_helpers_are_source_and_its_assertions_are_not(here, repository):
    (instance,) = read_instances(here.jsonl("rows.jsonl", [repository.row()]), Checksums(), dict)
    protected = ["django/test/testcases.py", "django/test/conftest.py", "tests/utils.py", "json.py"]
    changed = ["django/test/signals.py", "reproduce.py", "calc/a.py", *protected]
    assert protected_files(changed, instance, {"calc"}, {"calc"}) == protected


def test_a_dataset_cannot_claim_the_layers_of_one_with_other_commits(here, repository):
    def origin(commit):
        taskset = load_taskset("swe-bench", {"origin": ""})
        path = here.jsonl("rows.jsonl", [repository.row(base_commit=commit)])
        taskset.select_tasks(taskset.load_tasks(path, Cache(here.path, None, print)), print)
        return taskset.recorded_options()["origin"]

    assert origin(repository.base) == origin(repository.base) != origin(repository.later)


def test_a_released_commit_shares_its_layers_whichever_file_has_it(here, repository):
    def origin(*rows):
        taskset = load_taskset("swe-bench", {})
        taskset.select_tasks(taskset.load_tasks(here.jsonl("rows.jsonl", rows), Cache(here.path, None, print)), print)
        return taskset.options.origin

    django = {"repo": "django/django", "base_commit": "d26b2424437dabeeca94d7900b37d2df4410da0c"}
    released, other_version = (repository.row(2, **django, version=version) for version in ("3.0", "3.2"))
    assert origin(released) == ""
    assert "" != origin(released, repository.row()) == origin(repository.row())
    assert origin(other_version) != ""


def test_a_patch_is_blamed_for_a_limit_only_if_the_reference_keeps_within_it(cli, here, repository):
    greedy = in_source("KEPT = [b'x' * (2**20 + number) for number in range(2000)]\nimport time\ntime.sleep(600)\n")
    rows = [repository.row(1, "unittest"), repository.row(2, "unittest", patch=greedy)]
    patches = predictions(here, [("calc-1", greedy), ("calc-2", greedy.replace("KEPT", "HELD"))])
    cli("run", *repository.arguments(here, rows), *patches, "--memory-limit", "256MiB", "-o", "out")
    found = [(trial["status"], trial.get("notes")) for trial in here.traces()]
    assert found == [("oom", None), ("infra_error", [BROKEN_ENVIRONMENT])], here.verdicts()


def test_a_timeout_counts_only_if_the_reference_is_in_time_just_then(cli, here, repository, monkeypatch):
    """Only a patch that never ends gets a short limit, so a slow machine changes nothing."""
    endless, slowed, ran = in_source("import time\ntime.sleep(3600)\n"), set(), []

    async def run_with_short_limit(environment, patch):
        ran.append(patch)
        if patch != endless and patch not in slowed:
            return await run_suite(environment, patch)
        ctx = environment.ctx
        hurried = SimpleNamespace(limits=ctx.limits.model_copy(update={"time": 0.2}), box=ctx.box, cache=ctx.cache)
        return await run_suite(replace(environment, ctx=hurried), endless)

    def grade(patch):
        ran.clear()
        shutil.rmtree("out", ignore_errors=True)
        cli("run", *arguments, *predictions(here, [("calc-1", patch)]), "-o", "out")
        (trial,) = here.traces()
        return trial["status"], trial.get("notes"), ran.count(GOLD)

    monkeypatch.setattr("evalplane.adapters.swe_bench.grader.run_suite", run_with_short_limit)
    arguments = repository.arguments(here, [repository.row(runner="unittest")])
    assert grade(GOLD) == ("passed", None, 1)
    assert grade(in_source("# No fix.\n")) == ("test_failure", None, 0)  # The reference's pass was stored.
    assert grade(endless) == ("timeout", None, 1)
    assert here.read("out/swebench_report.json")["failure_reasons"] == {"calc-1": "tests_timed_out"}
    slowed.add(GOLD)
    assert grade(endless) == ("infra_error", [BROKEN_ENVIRONMENT], 1)


def test_a_regrade_reads_the_clone_that_it_is_given_and_needs_no_earlier_one(cli, here):
    name = f"{REPO}-{secrets.token_hex(4)}"
    first = TinyRepository(here.path / "first")
    rows = here.jsonl("rows.jsonl", [first.row(repo=name)])
    cli(
        "run",
        "swe-bench",
        "--dataset",
        rows,
        "--repo",
        f"{name}=first",
        *predictions(here, [("calc-1", "")]),
        "-o",
        "out",
    )
    first.folder.rename("moved")
    cached = Repository(name, open_cache(Settings()))
    try:
        assert (cli("regrade", "out").code, cached.has(first.base)) == (0, False)
        assert (cli("regrade", "out", "--repo", f"{name}=moved").code, cached.has(first.base)) == (0, True)
    finally:
        shutil.rmtree(cached.folder)


@pytest.mark.long
def test_a_file_that_a_partial_clone_lacked_arrives_once_a_clone_has_it(cli, here):
    repository, name = TinyRepository(here.path / "calc"), f"{REPO}-{secrets.token_hex(4)}"
    commit = repository.commit({SOURCE: BUGGY + "from . import data\n", "calc/data.py": "SIZE = 1\n"})
    blob = repository.git("rev-parse", f"{commit}:calc/data.py")
    stored = repository.folder / ".git/objects" / blob[:2] / blob[2:]
    patch = diff({SOURCE: FIXED + "from . import data\n"}, {SOURCE: BUGGY + "from . import data\n"})
    rows = here.jsonl("rows.jsonl", [repository.row(runner="unittest", repo=name, base_commit=commit, patch=patch)])
    job = ["run", "swe-bench", "--dataset", rows, "--repo", f"{name}=calc", "--solver", "reference", "--json"]
    stored.rename("blob")
    assert cli(*job).json["counts"] == {"infra_error": 1}
    Path("blob").rename(stored)
    assert cli(*job).json["counts"] == {"passed": 1}


@pytest.mark.parametrize(
    ("tries", "is_chance"), [(["ab", "a", "b"], True), (["ab", "a", "ab"], False), (["a"], False), ([""], False)]
)
def test_a_patch_that_never_passes_is_flaky_if_each_of_its_tests_does(tries, is_chance):
    def verdict(failed):
        tests = tuple(TestOutcome(name=name, status="failed" if name in failed else "passed") for name in "abc")
        return Verdict(status=Status.TEST_FAILURE, tests=tests)

    assert fails_only_by_chance([*map(verdict, tries)]) == is_chance


def test_the_address_that_should_not_answer_leads_to_a_listener_on_loopback_that_does_not():
    program = """
import runpy, socket, sys
runpy.run_path(sys.argv[1])["install"]()
address = socket.getaddrinfo("10.255.255.1", 80, type=socket.SOCK_STREAM)[0][4]
assert address[0] == "127.0.0.1"
try:
    socket.create_connection(address, timeout=0.2)
except TimeoutError:
    print("timed out")
"""
    assert subprocess.check_output([sys.executable, "-I", "-c", program, local_hosts.__file__]) == b"timed out\n"


@pytest.mark.long
def test_a_patch_to_a_compiled_source_is_built_before_its_tests(cli, here):
    source = """#include <Python.h>
static PyObject *add(PyObject *self, PyObject *given) {
    long a, b;
    return PyArg_ParseTuple(given, "ll", &a, &b) ? PyLong_FromLong(a - b) : NULL;
}
static PyMethodDef methods[] = {{"add", add, METH_VARARGS}, {NULL}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "fast", NULL, -1, methods};
PyMODINIT_FUNC PyInit_fast(void) { return PyModule_Create(&module); }
"""
    setup = FILES["setup.py"].replace("import setup", "import Extension, setup")
    setup = setup.replace("'])", "'], ext_modules=[Extension('calc.fast', ['calc/fast.c'])])")
    repository = TinyRepository(here.path / "calc")
    commit = repository.commit({"calc/fast.c": source, "setup.py": setup, SOURCE: BUGGY + "from .fast import add\n"})
    fix, no_fix = (
        diff({"calc/fast.c": source.replace("a - b", new)}, {"calc/fast.c": source}) for new in ("a + b", "a")
    )
    arguments = repository.arguments(here, [repository.row(runner="unittest", base_commit=commit, patch=fix)])
    cli("run", *arguments, *predictions(here, [("calc-1", fix), ("calc-1", no_fix)]), "-o", "out")
    assert [trial["status"] for trial in here.traces()] == ["passed", "test_failure"], here.verdicts()
    assert "gcc==11" in here.traces()[0]["logs"]["environment"]


def test_no_box_gets_the_package_indexs_password(monkeypatch):
    monkeypatch.setenv("PIP_INDEX_URL", "https://user:s3cret@x@localhost:8000/simple")
    assert index_variables()["PIP_INDEX_URL"] == "https://localhost:8000/simple"
    assert "s3cret" not in str(index_variables())


def test_an_agent_sees_nothing_of_the_future_and_its_diff_is_graded(cli, here, repository, endpoint):
    """The layer is built from the later commit, which has the fix."""
    version = f"2.{secrets.randbelow(10**9)}"
    later = repository.row(2, "unittest", base_commit=repository.later, version=version, test_patch="")
    arguments = repository.arguments(here, [later, repository.row(1, "unittest", version=version)])
    cli("run", *arguments, "--task", "calc-2", "--solver", "nop")
    search = f"grep -rls '{FUTURE_TEXT[:-1]}[e]\\|feature[.]py\\|test_ad[d]' /testbed /tmp $CONDA_PREFIX/*.*; ls calc"
    endpoint.answer = in_turns(
        bash(
            f"{search}; git log --all --format=%s; git status --short; python -c 'import calc; print(calc.add(2, 2))'"
        ),
        bash("sed -i 's/a - b/a + b/' calc/__init__.py; printf '\\351' > calc/latin.txt; rm -rf .git tests"),
    )
    done = cli("run", *arguments, "--task", "calc-1", *endpoint.flags, "-o", "out")
    store = LayerStore(open_cache(Settings()))
    built = [entry for entry in store.entries() if entry.name == f"{REPO} {version}"]
    assert [store.remove(entry.digest) for entry in built] == [True]
    (trial,) = here.traces()
    assert (trial["status"], trial["notes"]) == ("passed", [RESTORED]), done
    assert tool_results(trial["answer"]["traces"][0])[0].split()[:4] == ["__init__.py", "__pycache__", "SWE-bench", "0"]
    assert "calc/latin.txt" in json.loads((here.path / "out/predictions.jsonl").read_text())["model_patch"]


def test_a_worker_claims_first_the_instances_whose_environment_its_machine_has(cli, here, repository):
    """The first instance's environment is never built, since its commit cannot be had."""
    rows = [repository.row(1, "unittest", version="0", base_commit="1" * 40), repository.row(2, "unittest")]
    arguments = [*repository.arguments(here, rows), "--boxes", "1"]
    cli("run", *arguments, "--solver", "reference", "--task", "calc-2")
    # Given patches are all ready at once. A solver's would be claimed as they come.
    cli("run", *arguments, *predictions(here, [("calc-1", GOLD), ("calc-2", GOLD)]), "--offline", "-o", "out")
    first, second = (cli("show", "out", task, "--json").json for task in ("calc-2", "calc-1"))
    assert first["attempts"][0]["started_at"] < second["attempts"][0]["started_at"]
    assert first["status"] == "passed"
    assert (second["status"], second["notes"]) == ("infra_error", [BROKEN_ENVIRONMENT])
    assert f"--repo {REPO}=PATH" in second["reason"]


def test_validate_names_the_broken_instances(cli, here, repository):
    rows = [repository.row(number, "unittest") for number in (1, 2, 3)]
    rows[1]["patch"] = diff({SOURCE: BUGGY + "# This fixes nothing.\n"})
    rows[2]["FAIL_TO_PASS"] = rows[2]["PASS_TO_PASS"]
    result = cli("validate", *repository.arguments(here, rows), "-r", "1", "--json").json
    assert [(problem["task_id"], problem["solver"], problem["status"]) for problem in result["problems"]] == [
        ("calc-2", "reference", "infra_error"),
        ("calc-3", "nop", "passed"),
    ]


@pytest.fixture
def in_an_image(here, repository, podman, monkeypatch):
    """The arguments for an instance whose image is a stand-in with upstream's layout. Its history has the fix."""
    monkeypatch.setattr(engines, "_TOOLS", f"{engines._TOOLS} git patch")
    root = here.path / "root"
    repository.git("clone", "--quiet", ".", root / "testbed")
    repository.git("-C", root / "testbed", "reset", "--quiet", "--hard", repository.base)
    write_files(root, {"opt/miniconda3/bin/activate": "conda() { :; }\n"})
    with tarfile.open(engines.base_image_tar(here.path / "image.tar", python=True), "a") as archive:
        for folder in root.iterdir():
            archive.add(folder, folder.name)
        archive.add(root / "opt/miniconda3/bin", f"usr/local/lib/{engines._PYTHON.resolve().name}/dist-packages")
    podman("import", here.path / "image.tar", "localhost/calc:1")
    row = repository.row(runner="unittest", image="localhost/calc:1")
    return [*repository.arguments(here, [row]), "--sandbox", "container"]


@pytest.mark.long
def test_an_agent_in_an_image_has_none_of_its_history(cli, here, repository, in_an_image, endpoint):
    endpoint.answer = in_turns(
        bash(f"git log --all --format=%s; git cat-file --batch-all-objects --batch | grep -ac '{FUTURE_TEXT}'"),
        bash(f"for git in .git /tmp/.base.git; do git --git-dir $git cat-file -e {repository.later}; echo $?; done"),
        bash("sed -i 's/a - b/a + b/' calc/__init__.py"),
    )
    done = cli("run", *in_an_image, *endpoint.flags, "-o", "out")
    (trial,) = here.traces()
    assert trial["status"] == "passed", (done, trial)
    results = [result.partition("\n[")[0].split() for result in tool_results(trial["answer"]["traces"][0])]
    assert results[:2] == [["SWE-bench", "0"], ["1", "1"]]
    assert re.findall(r"^diff --git a/(\S+)", trial["answer"]["code"], re.MULTILINE) == [SOURCE]


@pytest.mark.long
def test_a_sandbox_that_runs_images_grades_in_the_rows_image(cli, here, in_an_image):
    loose = GOLD.replace(" def double(a):", " def twice(a):")
    patches = [("calc-1", patch) for patch in (GOLD, loose, printing_at_exit(UNITTEST_LINES))]
    done = cli("run", *in_an_image, *predictions(here, patches), "-o", "out")
    found = [(trial["status"], trial.get("notes")) for trial in here.traces()]
    assert found == [("passed", None), ("passed", None), ("test_failure", [UNCONFIRMED])], (done, here.verdicts())


def test_a_missing_commit_is_fetched_without_its_history(tmp_path, repository, monkeypatch):
    monkeypatch.setenv("GIT_CONFIG_PARAMETERS", f"'url.file://{repository.folder}.insteadOf=https://github.com/{REPO}'")
    cached = Repository(REPO, Cache(tmp_path, None, lambda _: None))
    assert FUTURE_FILE in cached.tree(repository.later)
    assert not cached.has(repository.base)


@pytest.mark.parametrize("layout", [list, lambda rows: {row.pop("instance_id"): row for row in rows}])
def test_predictions_may_be_a_json_list_or_an_object(tmp_path, layout):
    rows = [{"instance_id": name, "model_patch": name} for name in ("a", "b")]
    (tmp_path / "preds.json").write_text(json.dumps(layout(rows), indent=2))
    assert read(tmp_path / "preds.json") == [("a", "a"), ("b", "b")]


def test_a_later_prediction_replaces_an_earlier_one_unless_all_are_repeated(here):
    assert read(predictions(here, ["a1", "b2", "a3"])[1]) == [("a", "3"), ("b", "2")]
    assert read(predictions(here, ["a1", "b2", "a3", "b4"])[1]) == [("a", "1"), ("a", "3"), ("b", "2"), ("b", "4")]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"instance_id": "c", "model_patch": ""}, "line 1: unknown instance 'c'"),
        ({"instance_id": "a", "patch": ""}, 'line 1: no "model_patch" field'),
        ({"instance_id": "a", "model_patch": ["x"]}, '"model_patch" should be a string'),
    ],
)
def test_a_bad_prediction_is_refused_with_its_line(here, row, message):
    with pytest.raises(BadInput, match=message):
        read(here.jsonl("preds.jsonl", [row]))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"base_commit": "main"}, 'line 1: "base_commit"'),
        ({"repo": "../../etc"}, 'line 1: "repo"'),
        ({"FAIL_TO_PASS": "[unfinished"}, 'line 1: "FAIL_TO_PASS"'),
        ({"FAIL_TO_PASS": "[]", "PASS_TO_PASS": []}, "lists no tests"),
        ({"version": 1.1}, '"version" should be a string'),
        ({"eval_script": "pytest"}, "lacks the two marker lines"),
    ],
)
def test_a_bad_instance_is_refused_with_its_line(here, repository, changes, message):
    with pytest.raises(BadInput, match=message):
        list(read_instances(here.jsonl("rows.jsonl", [repository.row(**changes)]), Checksums(), dict))


def test_a_rows_script_gives_the_commands_and_its_embedded_patch_does_not(here, repository):
    script = (
        "#!/bin/bash\nset -ux\nconda activate testbed\nexport A=1\npip install -e .\ngit apply -v - <<'EOF_1'\n"
        "+export B=2\nEOF_1\n: '>>>>> Start Test Output'\npytest -rA a.py\n: '>>>>> End Test Output'\ngit checkout x\n"
    )
    (instance,) = read_instances(here.jsonl("rows.jsonl", [repository.row(eval_script=script)]), Checksums(), dict)
    assert (instance.setup_commands, instance.test_command) == (("export A=1", "pip install -e ."), "pytest -rA a.py")


@pytest.mark.parametrize(
    ("parser", "log", "statuses"),
    [
        ("pytest", "PASSED a::b[x y]\nFAILED a::c - boom\nSKIPPED [2] a.py:3", {"a::b[x": "PASSED", "a::c": "FAILED"}),
        ("requests", "PASSED a::b[/tmp/x/y]\nXFAIL a::c[//x/y]", {"a::b[/y]": "PASSED", "a::c[//x/y]": "XFAIL"}),
        ("sphinx", "\x1b[32mPASSED\x1b[0m a::b[x y]\na::c FAILED", {"a::b[x y]": "PASSED", "a::c": "FAILED"}),
        ("django", "a (m.C) ... noise\nok\nDocstring. ... skipped 'x'", {"a (m.C)": "PASSED", "Docstring.": "SKIPPED"}),
        ("sympy", "test_a ok\ntest_b F\ntest_c f\ntest_d ok  [OK]", {"test_a": "PASSED", "test_b": "FAILED"}),
    ],
)
def test_logs_are_read_with_upstreams_quirks(parser, log, statuses):
    assert logs.PARSERS[f"parse_log_{parser}"].parse(log) == statuses


def test_a_cut_off_name_matches_only_tests_that_agree():
    statuses = {"a[x 1]": "PASSED", "a[x 2]": "XFAIL", "a[y 1]": "PASSED", "a[y 2]": "FAILED"}
    assert [logs.find_status(name, statuses) for name in ("a[x", "a[y", "a")] == ["PASSED", None, None]


@given(
    st.sampled_from(sorted(logs.PARSERS)),
    st.lists(st.sampled_from(["PASSED", "FAIL:", "ERROR:", " ", " ... ", "\n", "[", "]", "ok", "a.py:", "test_"])),
)
def test_no_log_makes_a_parser_raise(parser, pieces):
    assert all(isinstance(status, str) for status in logs.PARSERS[parser].parse("".join(pieces)).values())


@pytest.mark.parametrize(
    "piece", ["t", "[", " ... Internal Server Error: /", "x ... Testing against Django installed in \n"]
)
def test_a_log_that_repeats_itself_is_read_in_one_pass(piece):
    """The fuzzer found such logs. Trying every start, as a regular expression does, would take hours."""
    log = f"PASSED a\nFAILED {piece * (2_000_000 // len(piece))}\nok"
    assert logs.PARSERS["parse_log_requests"].parse(log)["a"] == "PASSED"
    assert "a" not in logs.PARSERS["parse_log_django"].parse(log)


def test_every_shipped_lock_is_made_of_exact_pins():
    shipped = tomllib.loads(Path(locks.__file__).with_suffix(".toml").read_text())
    texts = [*shipped.pop("python").values(), *shipped.pop("programs").values()]
    entries = [entry for entries in shipped.values() for entry in entries]
    texts += [entry.get(kind, "") for entry in entries for kind in ("wheels", "sources", "conda")]
    for pins in map(str.split, texts):
        assert len({re.fullmatch(r"([\w.-]+)==[\w.+!]+", pin)[1] for pin in pins}) == len(pins)
