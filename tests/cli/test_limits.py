"""Each figure of docs/reference/limits.md is the code's own, and input past it is refused within a cap on memory and CPU time."""

import base64
import gzip
import io
import json
import pickle
import re
import resource
import tarfile
import time
import zipfile
import zlib
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path

import psutil
import pytest

from evalplane.domain.errors import BadInput
from evalplane.domain.rewards import build_request
from evalplane.domain.text import size_text
from evalplane.server import messages, upload_archives
from evalplane.server.messages import Refusal
from evalplane.server.service import Service
from testkit.agents import harbor_task, own_taskset
from testkit.contests import lcb_row, stdio_row
from testkit.runs import Parts
from testkit.servers import ServerProcess
from testkit.support import ROOT

MIB, GIB = 1 << 20, 1 << 30
ROWS = re.findall(
    r"^\| (.+?) \| ([\d,]*\d(?: [KMG]iB)?).* \|$", (ROOT / "docs/reference/limits.md").read_text(), re.MULTILINE
)
STATED = dict(ROWS)
RELEASED = ROOT / "tests/released_bundles/1"


@contextmanager
def capped(memory=400 * MIB, cpu_seconds=10):
    before, started = resource.getrlimit(resource.RLIMIT_AS), time.thread_time()
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + memory, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
    assert time.thread_time() - started < cpu_seconds


def number(figure):
    digits, _, unit = figure.replace(",", "").partition(" ")
    return int(digits) << {"": 0, "KiB": 10, "MiB": 20, "GiB": 30}[unit]


def names(figure, message):
    return re.search(rf"(?<![\d,.]){figure.replace(',', ',?')}(?!,?\d)", message)


def saved(content, name="given"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def sparse(size, name="given"):
    with Path(name).open("wb") as file:
        file.truncate(size)
    return name


def endless(start, name="given"):
    """A small file that unpacks to 2 GiB."""
    return saved(gzip.compress(start.encode()) + gzip.compress(b"x" * MIB) * 2048, name)


def rows(*given):
    return saved("\n".join(map(json.dumps, given)))


def samples(name):
    return ["run", "starter", "--samples", name]


def dataset(taskset, name):
    return ["run", taskset, "--dataset", name, "--solver", "nop"]


def harbor(config="", large=None, size=0, tasks=1):
    for place in range(tasks):
        folder = harbor_task(Path(f"tasks/{place}"), config)
    if large:
        sparse(size, folder / large)
    return dataset("harbor", "tasks")


def own(tasks="[Number(value=value) for value in range(3)]", head=""):
    body = f"@ep.reward\ndef right(self, trial): return True\ndef tasks(self): return {tasks}\n"
    return ["run", own_taskset(Path.cwd(), body, head=head), "--solver", "nop"]


def own_files(count, size):
    Path("data").mkdir()
    for place in range(count):
        sparse(size, f"data/{place}")
    return own(head='EVALPLANE_FILES = ["data"]')


def bundle(claimed=None, **changes):
    parts = Parts({path.name: path.read_bytes() for path in RELEASED.iterdir()}, **changes)
    with zipfile.ZipFile(parts.save("run.zip"), "a") as packed:
        if claimed:
            packed.writestr("files/" + "0" * 64, b"")
            packed.filelist[-1].file_size = claimed
    return ["verify", "run.zip"]


def claiming(size):
    """Private tests that say that they have this size."""
    return base64.b64encode(zlib.compress(pickle.BINUNICODE8 + size.to_bytes(8, "little"))).decode()


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def sample(text):
    return {"task_id": "Starter/0", "solution": text}


THREE = [stdio_row(name) for name in "abc"]
CRITERION = '[[criteria]]\nname = "c{}"\ndescription = "d"\n'

# By the row's first cell: the commands that go past a limit of n.
AT_FULL_SIZE = {
    "a samples file, or a dataset in EvalPlus's layout": [
        lambda n: samples(sparse(n + 1)),
        lambda n: dataset("starter", sparse(n + 1)),
    ],
    "one row of those": [lambda n: samples(endless('{"a": "'))],
    "one sample": [lambda n: samples(rows(sample("x" * (n + 1))))],
    "one integer": [lambda n: samples(saved('{"a": ' + "9" * (n + 1) + "}"))],
    "trials in a run": [lambda n: ["run", "starter", "--solver", "nop", "-r", n // 6 + 1]],
    "a contest dataset's file": [lambda n: dataset("stdio", sparse(n + 1))],
    "a statement, or a row's code": [lambda n: dataset("stdio", rows(stdio_row(statement="x" * (n + 1))))],
    "the number of a task's tests": [lambda n: dataset("stdio", rows(stdio_row(tests=[("", "")] * (n + 1))))],
    "a task's tests, unpacked": [lambda n: dataset("livecodebench", rows(lcb_row(private_test_cases=claiming(2 * n))))],
    "a run's config": [lambda n: ["run", "@", endless("#")]],
    "`task.toml`, `server.toml` or a rubric": [
        lambda n: harbor(large="task.toml", size=n + 1),
        lambda n: ["serve", "--no-workers", "--config", endless("#")],
        lambda n: [*harbor(), "--judge", endless("#")],
    ],
    "the nesting of any of those": [
        lambda n: ["run", "@", saved("a." * 400_000 + "a = 1")],
        lambda n: ["run", "@", saved(json.dumps({"options": nested(n + 1)}))],
        lambda n: harbor("[metadata]\nx = {" + ' "a" . ' * 100_000 + "a = 1}"),
        lambda n: ["serve", "--no-workers", "--config", saved("[" + "a." * 400_000 + "a]")],
        lambda n: [*harbor(), "--judge", saved("a = " + "[" * 100_000)],
    ],
    "a prompt template": [lambda n: ["run", "starter", "--prompt-template", endless("{prompt}")]],
    "`--checker`": [lambda n: [*dataset("stdio", rows(*THREE)), "--checker", saved("check = 1" + " " * n, "c.py")]],
    "a run's labels": [lambda n: ["run", "starter", *(f"--label={key}=v" for key in range(n + 1))]],
    "a label's key": [lambda n: ["run", "starter", "--label", "k" * (n + 1) + "=v"]],
    "a label's value": [lambda n: ["run", "starter", "--label", "k=" + "v" * (n + 1)]],
    "roles": [lambda n: [*harbor(), *(f"--role=r{role}=m" for role in range(n + 1))]],
    "a rubric's criteria": [lambda n: [*harbor(), "--judge", saved("".join(map(CRITERION.format, range(n + 1))))]],
    "a taskset's source": [lambda n: own_files(1, 64 * GIB)],
    "the files of that source": [lambda n: own_files(n, 0)],
    "the steps of a Harbor task": [
        lambda n: harbor("".join(f'[[steps]]\nname = "s{step}"\n' for step in range(n + 1)))
    ],
    "an instruction, `test.sh`, `solve.sh` or `setup.sh`": [
        lambda n: harbor(large="instruction.md", size=4 * GIB),
        lambda n: harbor(large="tests/test.sh", size=4 * GIB),
    ],
    "each folder of a Harbor task": [lambda n: harbor(large="tests/data", size=n + 1)],
    "what a zip unpacks to": [lambda n: bundle(claimed=n + 1)],
}
# Reaching these takes gigabytes or minutes. So the constant is held to the page, and then lowered.
LOWERED = {
    "all its tests, unpacked": ("grading.contest.index.MAX_TESTS_BYTES", 100, lambda: dataset("stdio", rows(*THREE))),
    "its tasks": ("grading.contest.index.MAX_TASKS", 2, lambda: dataset("stdio", rows(*THREE))),
    "what stays in memory: statements, code, and a task's tests if they have up to 16 KiB": (
        "grading.contest.index.MAX_HELD_BYTES",
        200,
        lambda: dataset("stdio", rows(*THREE)),
    ),
    "one of its rows": (
        "grading.contest.index.MAX_ROW_BYTES",
        MIB,
        lambda: dataset("stdio", saved('{"a": "' + "x" * 3 * MIB)),
    ),
    "one private test": (
        "adapters.livecodebench.rows.MAX_TEST_BYTES",
        10,
        lambda: dataset("livecodebench", rows(lcb_row())),
    ),
    "one of its tasks": ("grading.tasks.MAX_TASK_BYTES", 10, own),
    "all its tasks": ("grading.tasks.MAX_ALL_TASKS_BYTES", 50, own),
    "the number of its tasks": (
        "grading.tasks.MAX_TASKS",
        1000,
        lambda: own("(Number(value=value) for value in range(10**12))"),
    ),
    "Harbor tasks in a dataset": ("adapters.harbor.dataset._MAX_TASKS", 2, lambda: harbor(tasks=3)),
    "the files in such a folder": ("adapters.harbor.dataset._MAX_FILES", 1, lambda: harbor(large="tests/second")),
    "a bundle's files": ("reports.bundles.archive.MAX_MEMBERS", 5, bundle),
    "one row of a bundle": ("reports.bundles.row_parser.MAX_ROW_BYTES", 20, bundle),
    "its manifest or report": ("reports.bundles.bundle.MAX_DOCUMENT_BYTES", 20, bundle),
}
CASES = {"cases": [{"args": [], "expected": 1}], "entry_point": "f"}
REWARD_REQUESTS = {
    "its items": lambda n: (["x"] * (n + 1), {}),
    "its `cases` or `stdio` tests, for one task": lambda n: (
        ["x"],
        {"tests": CASES | {"cases": CASES["cases"] * (n + 1)}},
    ),
    "one of its programs, completions or asserts": lambda n: (["x" * (n + 1)], {}),
    "one of its integers": lambda n: (["x"], {"tests": CASES | {"cases": [{"args": [], "expected": 10**n}]}}),
    "its labels, of 100 characters each": lambda n: (["x"], {"labels": {f"k{key}": "v" for key in range(n + 1)}}),
}
ROUTES = {"a JSON body": "runs", "an upload": "uploads", "the body of a request for rewards": "rewards"}
PLACES = {
    "uploads": "uploads",
    "previews": "previews",
    "reports and downloads": "long_reads",
    "event streams": "streams",
}
ALONE = {"its nesting", "the files of an uploaded folder", "that folder's depth", "JSON bodies, together"}


def test_every_stated_limit_has_a_test():
    assert sorted(what for what, _ in ROWS) == sorted(
        [*AT_FULL_SIZE, *LOWERED, *REWARD_REQUESTS, *ROUTES, *PLACES, *ALONE]
    )


@pytest.fixture
def refusal(command, here, monkeypatch):
    monkeypatch.setenv("EVALPLANE_HOME", str(here.path / "home"))
    monkeypatch.setenv("EVALPLANE_CACHE", str(here.path / "cache"))
    monkeypatch.setenv("EVALPLANE_OFFLINE", "1")

    def message(arguments):
        with capped():
            done = command(*arguments)
        assert done.code in (1, 2) if arguments[0] == "verify" else done.code == 2, done
        assert not (here.path / "home").exists()
        return (done.out + done.err).replace(str(here.path), "")

    return message


@pytest.mark.parametrize(("what", "way"), [(what, n) for what, ways in AT_FULL_SIZE.items() for n in range(len(ways))])
def test_past_a_limit(refusal, what, way):
    message = refusal(AT_FULL_SIZE[what][way](number(STATED[what])))
    assert names(STATED[what], message), message


def test_a_row_that_nests_without_end(refusal):
    assert "nested too deeply" in refusal(samples(saved('{"a": ' + "[" * 8 * MIB)))


@pytest.mark.parametrize("what", LOWERED)
def test_past_a_lowered_limit(refusal, monkeypatch, what):
    place, lowered, arguments = LOWERED[what]
    module, _, name = f"evalplane.{place}".rpartition(".")
    assert getattr(import_module(module), name) == number(STATED[what])
    monkeypatch.setattr(f"{module}.{name}", lowered)
    message = refusal(arguments())
    assert names(size_text(lowered) if "iB" in STATED[what] else f"{lowered:,}", message), message


@pytest.mark.parametrize("what", REWARD_REQUESTS)
def test_past_a_limit_of_a_request_for_rewards(what):
    with capped(), pytest.raises(BadInput) as error:
        build_request(*REWARD_REQUESTS[what](number(STATED[what])))
    assert names(STATED[what], str(error.value))


def test_a_body_is_refused_by_its_length_or_its_nesting(tmp_path, storage, home):
    with ServerProcess(tmp_path, "--no-workers", home=home) as server:
        for what, route in ROUTES.items():  # None of the body is sent, so none of it can be held.
            headers = {"Content-Length": str(number(STATED[what]) + 1), "Connection": "close"}
            answer = server.request("POST", f"/v1/{route}", server.admin_token, headers)
            assert (answer.status, bool(names(STATED[what], answer.json()["detail"]))) == (413, True)
        answer = server.request("POST", "/v1/runs", server.admin_token, json=nested(number(STATED["its nesting"]) + 2))
        assert names(STATED["its nesting"], answer.json()["detail"])


def test_an_uploaded_folder(tmp_path, monkeypatch):
    def unpack_error(*entries):
        packed = io.BytesIO()
        with tarfile.open(fileobj=packed, mode="w") as archive:
            for name in entries:
                archive.addfile(tarfile.TarInfo(name))
        with capped(), pytest.raises(BadInput) as error:
            upload_archives.extract(io.BytesIO(packed.getvalue()), tmp_path / str(len(entries)))
        return str(error.value)

    depth, files = STATED["that folder's depth"], STATED["the files of an uploaded folder"]
    assert f"{files} files, up to {depth} deep" in unpack_error("a/" * number(depth) + "a")
    monkeypatch.setattr(upload_archives, "_MAX_ENTRIES", 2)
    assert "may have 2 files" in unpack_error(*"abc")


@pytest.mark.parametrize("what", PLACES)
def test_requests_at_once(what):
    places = Service.__dataclass_fields__[PLACES[what]].default_factory()
    with ExitStack() as held:
        for _ in range(number(STATED[what])):
            held.enter_context(places.taken())
        with pytest.raises(Refusal, match=f"busy with other {what}"):
            held.enter_context(places.taken())


def test_bodies_are_bounded_together_until_they_are_answered():
    allowance, limit = messages.BodyBudget(), number(STATED["JSON bodies, together"])
    with allowance.share() as take:
        take(limit)
        with allowance.share() as take_more, pytest.raises(Refusal, match="too many large requests"):
            take_more(1)
    with allowance.share() as take:
        take(limit)
