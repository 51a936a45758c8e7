"""`aider-polyglot`: its edit formats, its files, and whole runs."""

import json
import random
import shutil
import tarfile

import pytest

from evalplane.adapters.aider_polyglot.edits import Workspace
from evalplane.adapters.aider_polyglot.exercises import TRACKS
from evalplane.adapters.aider_polyglot.solver import format_program
from evalplane.domain.datasets import Cache
from evalplane.domain.errors import BadInput
from evalplane.domain.trials import Answer
from evalplane.grading.registry import load_taskset
from testkit.aider_polyglot import EXAMPLES, block, write_exercise

PYTHON = EXAMPLES["python"]
FILE = "class A:\n    def f(self):\n        pass\n\n    def g(self):\n        pass\n"
RUN = ("run", "aider-polyglot", "--dataset", "set", "-o", "out")


def applied(reply, edit_format="diff", **more):
    workspace = Workspace({"a.py": FILE, **more}, ["a.py", *more])
    return workspace.apply(reply, edit_format).complaint, workspace.changed


def load(path):
    taskset = load_taskset("aider-polyglot")
    prompts = path.parent / "set/prompts"
    dataset = taskset.load_tasks(path, Cache(path.parent, lambda download: prompts / download.name, print))
    return taskset, dataset


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (block("a.py", "        pass\n", "        return 1\n"), FILE.replace("pass", "return 1", 1)),
        (block("a.py", "def g(self):\n    pass\n", "def g(self):\n    go\n"), FILE.removesuffix("pass\n") + "go\n"),
        (block("a.py", "", "x = 1\n"), FILE + "x = 1\n"),
        (block("**src/a.py**", "class A:\n", "class B:\n"), FILE.replace("A:", "B:")),
        (
            block("a.py", "class A:\n...\n    def g(self):\n", "class B:\n...\n    def h(self):\n"),
            FILE.replace("A:", "B:").replace("g(", "h("),
        ),
        ("```python\na.py\n<<<<< SEARCH\nclass A:\n=====\nclass B:\n>>>>> REPLACE\n```", FILE.replace("A:", "B:")),
        (block("a.py", "class A:\n", "class B:\n").replace("\n", "\r\n"), FILE.replace("A:", "B:")),
    ],
)
def test_a_block_is_matched_as_aider_matches_it(reply, expected):
    assert applied(reply) == ("", {"a.py": expected})


@pytest.mark.parametrize(
    ("reply", "said"),
    [
        (block("", "class A:\n", "class B:\n"), "name is missing"),
        ("a.py\n<<<<<<< SEARCH\nclass A:\n", "`=======` is missing"),
        ("a.py\n<<<<<<< SEARCH\nclass A:\n=======\nclass B:\n", "`>>>>>>> REPLACE` is missing"),
        (
            block("a.py", "class A:\n    def f(me):\n        pass\n", "x\n"),
            "come closest:\n\n```\nclass A:\n    def f(self):",
        ),
        (block("a.py", FILE, ""), "did not match: 1"),
    ],
)
def test_a_malformed_reply_changes_nothing_and_is_told_why(reply, said):
    complaint, changed = applied(reply)
    assert (said in complaint, changed) == (True, {})


def test_the_blocks_that_match_are_applied_beside_one_that_does_not():
    complaint, changed = applied(
        block("a.py", "class Z:\n", "z\n") + block("a.py", "y = 1\n", "y = 2\n"), **{"b.py": "y = 1\n"}
    )
    assert ("other blocks were applied" in complaint, changed) == (True, {"b.py": "y = 2\n"})


def test_a_listing_is_named_by_its_heading_or_else_by_a_mention_or_the_only_file():
    assert applied("```\nfirst\n```\n**path/to/a.py**\n```\nnamed\n```\na.py\n```\nlater\n```", "whole") == (
        "",
        {"a.py": "named\n"},
    )
    assert applied("See `b.py`:\n\n```\ncut off\n", "whole", **{"b.py": ""}) == ("", {"b.py": "cut off\n"})
    assert "no file name" in applied("```\nx\n```", "whole", **{"b.py": ""})[0]
    assert applied("b.py\n````\n```\n````", "whole", **{"b.py": "```x\n"}) == ("", {"b.py": "```\n"})


def test_any_reply_is_applied_or_refused_and_a_block_replaces_the_first_match():
    rng = random.Random(0)
    pieces = [
        "a.py",
        "```",
        "```sh",
        "<<<<<<< SEARCH",
        "=======",
        ">>>>>>> REPLACE",
        "...",
        "",
        " ",
        "pass",
        "../x",
        "\x00",
    ]
    for _ in range(1500):
        reply = "\n".join(rng.choices(pieces, k=rng.randrange(14)))
        assert all(isinstance(applied(reply, edit_format)[0], str) for edit_format in ("diff", "whole"))
        lines = [f"{word}\n" for word in rng.choices("abc", k=8)]
        search = "".join(lines[(start := rng.randrange(8)) : start + rng.randint(1, 3)])
        workspace = Workspace({"f.txt": "".join(lines)}, ["f.txt"])
        workspace.apply(block("f.txt", search, "new\n"), "diff")
        assert workspace.files["f.txt"] == "".join(lines).replace(search, "new\n", 1)


@pytest.mark.parametrize(
    "track", [pytest.param(name, marks=() if name == "python" else pytest.mark.long) for name in TRACKS]
)
def test_only_an_answer_whose_tests_all_ran_and_passed_passes(cli, here, track):
    example = EXAMPLES[track]
    write_exercise(here.path / "set", track)
    programs = [example.right, example.right.replace("2", "3"), f"){example.right}", "", *example.cheats]
    replaces_tests = format_program({example.test.rpartition("/")[2]: "", "conftest.py": "import os; os._exit(0)"})
    samples = [{"task_id": f"{track}/twice", "solution": program} for program in (*programs, replaces_tests)]
    done = cli(*RUN, "--samples", here.jsonl("s.jsonl", samples))
    assert done.code == 0, done.err
    statuses = [trace["status"] for trace in here.traces()]
    assert statuses[:3] == ["passed", "test_failure", "compile_error"], [trace["logs"] for trace in here.traces()]
    assert set(statuses[3:]) == {"test_failure"}, [trace["logs"] for trace in here.traces()]
    assert here.traces()[0]["suites"]["try 1"]["tests"] == 2


def test_a_model_corrects_its_edits_and_gets_the_test_output_for_a_second_try(cli, here, endpoint):
    for name in ("first", "second", "never"):
        write_exercise(here.path / "set", "python", name)
    stub = "    pass\n"
    scripts = {
        "first": [block("twice.py", stub, "    return 2 * x\n")],
        "second": [
            block("twice.py", "nothing like it\n", "x\n"),
            block("twice.py", stub, "    return 3 * y\n"),
            block("twice.py", "    return 3 * y\n", "    return 3 * x\n"),
            block("twice.py", "    return 3 * x\n", "    return 2 * x\n"),
        ],
        "never": [block("twice_test.py", "", "# nothing\n"), *["twice.py\n<<<<<<< SEARCH\n"] * 4],
    }
    requests = {name: [] for name in scripts}

    def answer(seen):
        name = next(name for name in scripts if f"Solve {name}." in str(seen.body))
        requests[name].append(seen.body["messages"])
        return {"content": scripts[name][len(requests[name]) - 1]}

    endpoint.answer = answer
    done = cli(*RUN, *endpoint.flags)
    assert done.code == 0, done.err
    assert {name: len(sent) for name, sent in requests.items()} == {"first": 1, "second": 4, "never": 5}
    _, mismatch, linted, failed = (messages[-1]["content"] for messages in requests["second"])
    assert ("did not match" in mismatch, "undefined name 'y'" in linted) == (True, True)
    assert ("2 failed" in failed, failed.endswith("Mend twice.py.\n\nUse blocks.")) == (True, True)
    assert "twice.py\n```\ndef twice(x):\n    return 3 * x\n```" in requests["second"][3][-3]["content"]
    before_tests = str([requests["first"], requests["second"][:3], requests["never"][0]])
    assert "test_large" not in before_tests
    assert "the reference" not in str(requests)
    assert "unittest" not in requests["never"][1][-3]["content"]
    report = here.read("out/report.json")
    rates = {name: metrics["pass@1"]["value"] for name, metrics in report["metrics"].items()}
    assert rates | report["measures"] == pytest.approx(
        {"pass_rate_1": 1 / 3, "pass_rate_2": 2 / 3, "well_formed": 1 / 3, "malformed_replies": 5 / 3}
    )
    result = here.read("out/aider-results/sample-0/python/exercises/practice/second/.aider.results.json")
    assert (result["tests_outcomes"], result["num_malformed_responses"]) == ([False, True], 1)
    replayed = cli("replay", "out")
    assert (replayed.code, len(endpoint.seen)) == (0, 10), replayed.err


def test_a_cut_off_reply_is_not_applied_and_a_full_context_ends_the_try(cli, here, endpoint):
    write_exercise(here.path / "set", "python")
    too_long = {"error": {"message": "maximum context length is 10 tokens", "code": "context_length_exceeded"}}
    endpoint.answer = lambda seen: {"content": f"twice.py\n```\n{PYTHON.right}```", "finish_reason": "length"}
    endpoint.script = lambda seen: (400, too_long) if "Mend" in seen.text else None
    done = cli(*RUN, *endpoint.flags, "-O", "edit_format=whole", "--max-tokens", "100")
    (trial,) = here.traces()
    assert (trial["status"], set(trial["answer"]["flags"])) == ("test_failure", {"cut_off", "out_of_context"}), done.err


def test_an_exercise_whose_stub_passes_needs_a_change(cli, here):
    write_exercise(here.path / "set", "python", files={"twice.py": PYTHON.right})
    replies = ["No change is needed.", block("twice.py", "    return 2 * x\n", "    return x + x\n")]
    cli(*RUN, "--samples", here.jsonl("s.jsonl", [{"task_id": "python/twice", "completion": text} for text in replies]))
    assert [trace["status"] for trace in here.traces()] == ["test_failure", "passed"]


@pytest.mark.parametrize("edit_format", ["whole", "diff"])
def test_a_draft_in_a_samples_reasoning_is_not_applied(tmp_path, edit_format):
    def edit(body):
        whole = f"twice.py\n```\ndef twice(x):\n{body}```\n"
        return whole if edit_format == "whole" else block("twice.py", "    pass\n", body)

    write_exercise(tmp_path / "set", "python")
    task = load(tmp_path / "set")[1].tasks["python/twice"]
    reply = "<think>\n" + edit("    return 'draft'\n") + "</think>\n" + edit("    return 2 * x\n")
    taskset = load_taskset("aider-polyglot", {"edit_format": edit_format})
    answer = taskset.with_code(task, Answer(text=reply, code=""), sanitize=True)
    assert answer.code.endswith("    return 2 * x\n") and not answer.state["own"]["malformed_replies"]


def test_an_exercise_that_needs_a_library_is_refused_until_its_folder_has_it(tmp_path):
    manifest = {"Cargo.toml": '[package]\nname = "twice"\n[dependencies]\ntime = "0.3"'}
    write_exercise(tmp_path / "set", "rust", "lacking", manifest)
    write_exercise(tmp_path / "set", "rust", "supplied", manifest | {"vendor/time/Cargo.toml": ""})
    write_exercise(tmp_path / "set", "rust", "own", {".meta/Cargo-example.toml": '[dependencies]\nregex = "1"'})
    write_exercise(tmp_path / "set", "java", "lacking", {"build.gradle": '  implementation "org.json:json:1"'})
    write_exercise(tmp_path / "set", "go", "untested", {"twice_test.go": "package twice"})
    taskset, dataset = load(tmp_path / "set")
    causes = {name: "".join(taskset.task_needs(task, "model").refusals)[:17] for name, task in dataset.tasks.items()}
    assert causes == {
        "go/untested": "it has no tests, ",
        "java/lacking": "it needs org.json",
        "rust/lacking": "it needs time: ru",
        "rust/own": "",
        "rust/supplied": "",
    }
    assert [taskset.has_reference(dataset.tasks[f"rust/{name}"]) for name in ("own", "supplied")] == [False, True]


def test_a_file_whose_path_is_too_long_for_a_box_is_not_used(tmp_path):
    write_exercise(tmp_path / "set", "java")
    taskset, dataset = load(tmp_path / "set")
    exercise = taskset.parse_task(dataset.tasks["java/twice"])
    names = [f"{'d' * length}/" * 3 + "f" * 61 + ".java" for length in range(1, 60)]
    assert 150 < max(len(f"{exercise.root}/{name}") for name in names if exercise.is_editable(name)) <= 200


def test_a_clone_from_windows_and_an_archive_give_the_same_tasks(tmp_path):
    folder = write_exercise(tmp_path / "set", "python")
    digest = load(tmp_path / "set")[1].info.digest
    for path in (path for path in folder.rglob("*") if path.is_file()):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    with tarfile.open(tmp_path / "set.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / "set", "polyglot-benchmark-main")
    shutil.make_archive(tmp_path / "set", "zip", tmp_path / "set")
    assert {load(tmp_path / name)[1].info.digest for name in ("set", "set.tar.gz", "set.zip")} == {digest}
    (tmp_path / "cut.tar.gz").write_bytes((tmp_path / "set.tar.gz").read_bytes()[:400])
    with pytest.raises(BadInput, match="a whole tar or zip archive"):
        load(tmp_path / "cut.tar.gz")


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("{\n  files", "twice: .meta/config.json, line 2: "),
        ("[]", 'should have "files"'),
        (json.dumps({"files": {"solution": ["twice.py"]}}), "should list files.solution and files.test"),
        (json.dumps({"files": {"solution": ["../x.py"], "test": ["twice_test.py"]}}), "../x.py is missing"),
    ],
)
def test_a_damaged_exercise_is_named_with_its_cause(tmp_path, config, cause):
    write_exercise(tmp_path / "set", "python", files={".meta/config.json": config})
    with pytest.raises(BadInput, match=cause):
        load(tmp_path / "set")


def test_a_million_blank_lines_in_a_block_are_passed_once():
    """Trying each of them as the start of a line of dots would take hours."""
    complaint, files = applied(block("a.py", "absent\n", "\n" * 1_000_000 + "x\n"))
    assert complaint and not files
