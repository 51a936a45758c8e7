"""What a box shows of the host works there, and only the task decides whether a missing package is our fault."""

import asyncio
import json
import shutil
import subprocess
import tempfile
from contextlib import aclosing
from pathlib import Path

import pytest

import evalplane
from evalplane.app.rewards import in_process
from evalplane.app.settings import Settings
from evalplane.app.tier_choice import make_tier
from evalplane.domain.limits import Limits
from evalplane.domain.programs import Cases, Program, pack_inputs
from evalplane.sandbox import host_tools
from evalplane.sandbox.pool import BoxPool
from evalplane.sandbox.runner import Usage
from testkit.box_support import opened
from testkit.isolation import why_no_hosts
from tests.sandbox.test_every_tier import working_tier

TIERS = ["namespace", "restricted", *(pytest.param(name, marks=pytest.mark.long) for name in ("container", "gvisor"))]

# Each prints 7.
TOOLCHAINS = {
    "java": "echo 'class A { public static void main(String[] a) { new java.security.SecureRandom().nextInt(); "
    "System.out.println(7); } }' > A.java && java -Xshare:auto -XX:TieredStopAtLevel=1 A.java",
    "gcc": "echo 'int puts(); int main() { puts(\"7\"); }' > a.c && cc -w a.c && ./a.out",
    "git": "git init -q repository && echo 7",
    "node": "node -e 'console.log(7)'",
    "perl": "perl -MPOSIX -le 'print floor(7.5)'",
    "awk": "awk 'BEGIN { print 7 }'",
}


def make_environment(python, folder):
    subprocess.run([python, "-m", "venv", "--without-pip", folder], check=True)
    (packages,) = folder.glob("lib/python*/site-packages")
    (packages / "own_package.py").write_text("VALUE = 7")
    return packages


@pytest.fixture(scope="module")
def temporary():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        if why_no_hosts():  # Root's boxes then have no way into a private folder.
            Path(folder).chmod(0o755)
        yield Path(folder)


@pytest.fixture(scope="module")
def environment(programs, temporary):
    """It has none of the default packages, one of its own, and one that is installed as editable."""
    packages = make_environment(programs.box_python().on_host, temporary / "env")
    (temporary / "project").mkdir()
    (temporary / "project/editable.py").write_text("VALUE = 7")
    (packages / "editable.pth").write_text(str(temporary / "project"))
    return temporary / "env"


async def value_in(tier, source):
    pool, cases = BoxPool(tier, 1), Cases(pack_inputs([[]]), [30.0], 30.0, 30.0, Limits())
    try:
        async with pool.runner() as runner, aclosing(runner.execute(Program(source, "f"), cases, Usage())) as batches:
            (outcome,) = [outcome async for batch in batches for outcome in batch]
        return getattr(outcome, "reason", None) or outcome.value()
    finally:
        await pool.close()


async def printed_in(tier, commands):
    try:
        async with opened(tier) as box:
            results = {name: await box.exec(command) for name, command in commands.items()}
        return {name: result.stdout or result.stderr for name, result in results.items()}
    finally:
        await tier.close()


@pytest.mark.parametrize("name", TIERS)
def test_the_toolchains_that_a_box_shows_can_start(request, name):
    commands = {tool: command for tool, command in TOOLCHAINS.items() if is_shown(tool)}
    commands["pytest"] = "echo 'def test(): pass' > test_a.py && pytest -q > /dev/null && echo 7"
    commands["openssl"] = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=a -keyout key -out crt && echo 7"
    commands["python"] = "python -c 'import zoneinfo, sortedcontainers; zoneinfo.ZoneInfo(\"Asia/Tokyo\"); print(7)'"
    assert asyncio.run(printed_in(working_tier(request, name), commands)) == dict.fromkeys(commands, b"7\n")


def is_shown(tool):
    found = shutil.which("javac" if tool == "java" else tool, path="/usr/bin")
    return found and any(map(Path(found).resolve().is_relative_to, host_tools.programs()))


def test_files_that_may_hold_passwords_are_not_shown():
    patterns = host_tools._SETTINGS.split()
    secrets = "environment maven/settings.xml ssl/private/key java-17-openjdk/net.properties R/Renviron.site npmrc"
    secrets += " R/repositories php/8.2/cli/conf.d/20-newrelic.ini php/8.2/mods-available/redis.ini"
    for secret in (Path("/etc", name) for name in secrets.split()):
        assert not any(path.match(pattern) for path in (secret, *secret.parents) for pattern in patterns)


@pytest.mark.parametrize("name", TIERS)
def test_an_environment_in_the_temporary_folder_is_usable(request, environment, name):
    working_tier(request, name)
    source = "def f():\n    import own_package, os\n    return own_package.VALUE, os.listdir()"
    assert asyncio.run(value_in(make_tier(name, Settings(), environment), source)) == (7, [])
    command = {"python": "python -c 'import own_package; print(own_package.VALUE)'"}
    assert asyncio.run(printed_in(make_tier(name, Settings(), environment), command)) == {"python": b"7\n"}


def test_so_is_one_whose_interpreter_is_there_too(programs, tier, temporary):
    managed, base = programs.box_python().on_host.parent.parent, temporary / "base"
    shutil.copytree(managed / "bin", base / "bin", symlinks=True)
    unused = shutil.ignore_patterns("site-packages", "test", "libopenblas*", "*.a", "t[ck]*8.6")
    shutil.copytree(managed / "lib", base / "lib", symlinks=True, ignore=unused)
    (next(base.glob("lib/python3.??")) / "site-packages").mkdir()
    make_environment(base / "bin/python", temporary / "above")
    (temporary / "link").symlink_to(base / "bin/python")
    for python, source in {"above": "from own_package import VALUE", "link": "import json\nVALUE = 7"}.items():
        found = make_tier("namespace", Settings(), temporary / python)
        assert asyncio.run(value_in(found, f"{source}\nf = lambda: VALUE")) == 7


def test_a_wrong_program_cannot_avoid_its_zero_by_importing_what_the_box_lacks(environment, any_tier, monkeypatch):
    monkeypatch.setenv("EVALPLANE_PYTHON", str(environment))
    monkeypatch.setattr(in_process, "_locals", {})
    codes = ["from own_package import VALUE\ndef f(): return VALUE\nprint(VALUE)"]
    codes += [f"import {name}\ndef f(): return 0\nprint(0)" for name in ("scipy.stats", "editable", "made_up")]
    for tests in ({"asserts": ["assert f() == 7"]}, {"stdio": [{"input": "", "output": "7"}]}):
        assert [reward.reward for reward in evalplane.grade(codes, tests=tests)] == [1.0, 0.0, 0.0, 0.0]


@pytest.mark.parametrize("package", ["sympy", pytest.param("editable", marks=pytest.mark.long)])
def test_a_missing_package_that_the_reference_needs_is_our_fault(cli, here, environment, package):
    solution = f"import {package}\nprint(7)"
    task = {"id": "a", "prompt": "Print 7.", "tests": [{"input": "", "output": "7"}], "solution": solution}
    (here.path / "tasks.jsonl").write_text(json.dumps(task))
    done = cli(
        "run", "stdio", "--dataset", "tasks.jsonl", "--solver", "reference", "--python", environment, "-o", "out"
    )
    assert [verdict[2] for verdict in here.verdicts()] == ["infra_error"], done.err
    assert (done.code, f"needs {package}" in here.verdicts()[0][3]) == (1, True)
