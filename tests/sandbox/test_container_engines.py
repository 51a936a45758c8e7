"""What differs between engines, and names of images. These need no engine."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalplane.app.settings import Settings
from evalplane.app.tier_choice import make_tier
from evalplane.domain.boxes import BoxSpec
from evalplane.domain.errors import BadInput, StopRun
from evalplane.sandbox.containers import arguments
from evalplane.sandbox.containers.arguments import ContainerBase, read_only
from evalplane.sandbox.containers.engine import described, find_engine
from evalplane.sandbox.containers.images import Image, Images, in_full
from evalplane.standalone.host import build_watchdog

DIGEST = "@sha256:" + "a" * 64
DOCKER = {
    **dict.fromkeys(["CpuCfsQuota", "MemoryLimit", "PidsLimit"], False),
    "ServerVersion": "20.10.24",
    "NCPU": 2,
    "Runtimes": {"runc": {}},
    "SecurityOptions": ["name=rootless"],
    "Driver": "overlay2",
    "DriverStatus": [["Backing Filesystem", "xfs"]],
}


@pytest.mark.parametrize(
    ("reference", "full"),
    [
        ("ubuntu", "docker.io/library/ubuntu:latest"),
        ("team/task:1.0", "docker.io/team/task:1.0"),
        ("docker.io/python:3.13-slim", "docker.io/library/python:3.13-slim"),
        (f"registry.example:5000/a/b-c__d:tag{DIGEST}", f"registry.example:5000/a/b-c__d{DIGEST}"),
        ("localhost/own", "localhost/own:latest"),
        ("dir:folder", "docker.io/library/dir:folder"),
    ],
)
def test_names_are_read_as_docker_reads_them(reference, full):
    assert "".join(in_full(reference)) == full


@pytest.mark.parametrize("reference", ["", "-v", "Upper", "a b", "a\n", "oci-archive:/file", "a@sha256:1", "a" * 10**6])
def test_other_texts_are_no_names(reference):
    with pytest.raises(BadInput, match="not an image's name"):
        in_full(reference)


@given(st.text("ab1.:/-_", max_size=12))
def test_a_full_name_stays_as_it_is(text):
    try:
        full = in_full(text)
    except BadInput:
        return
    assert in_full("".join(full)) == full


@pytest.fixture
def scripted(tmp_path, monkeypatch):
    def install(script):
        (tmp_path / "engine").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "engine").chmod(0o755)
        monkeypatch.setenv("EVALPLANE_CONTAINER_ENGINE", str(tmp_path / "engine"))
        monkeypatch.setenv("EVALPLANE_CONTAINER_IMAGE", "python")

    return install


@pytest.mark.parametrize(
    ("script", "name", "message"),
    [
        ("echo 'Cannot connect to the Docker daemon' >&2; exit 1", "container", "Start the engine"),
        ("""echo '{"ServerErrors": ["permission denied while trying to connect"]}'""", "container", "Join the group"),
        ("echo hello", "container", "does not answer as Podman or Docker does"),
        (f"echo '{json.dumps(DOCKER)}'", "gvisor", "Docker has no runtime runsc"),
    ],
)
def test_an_engine_that_cannot_serve_gives_the_cure(scripted, script, name, message):
    scripted(script)
    with pytest.raises(StopRun, match=message):
        make_tier(name, Settings()).runtime_info()


def test_wrong_settings(monkeypatch):
    monkeypatch.setenv("EVALPLANE_CONTAINER_ENGINE", "/absent/podman")
    with pytest.raises(StopRun, match="/absent/podman is not a program"):
        make_tier("container", Settings()).runtime_info()
    monkeypatch.setenv("EVALPLANE_BUILD_NETWORK", "--privileged")
    with pytest.raises(BadInput, match="EVALPLANE_BUILD_NETWORK"):
        make_tier("container", Settings())


def test_a_pulled_image_is_pinned_by_its_own_registrys_digest(scripted, tmp_path):
    found = [{"Id": "b" * 64, "RepoDigests": ["another/name@sha256:" + "0" * 64, f"team/task{DIGEST}"]}]
    scripted(
        f"""case $1 in
        info) echo '{json.dumps(DOCKER)}';;
        pull) echo "$3" >> {tmp_path}/pulled;;
        image) [ -e {tmp_path}/pulled ] && echo '{json.dumps(found)}' || {{ echo 'No such image' >&2; exit 1; }};;
        esac"""
    )

    async def pin_thrice(tier):
        return set(await asyncio.gather(*(tier.pin("team/task:1") for _ in range(3))))

    assert asyncio.run(pin_thrice(make_tier("container", Settings()))) == {f"docker.io/team/task{DIGEST}"}
    assert (tmp_path / "pulled").read_text() == "docker.io/team/task:1\n"


def test_those_who_wait_for_a_pull_share_its_failure(scripted, tmp_path):
    scripted(
        f"""case $1 in
        info) echo '{json.dumps(DOCKER)}';;
        pull) echo >> {tmp_path}/pulled; echo toomanyrequests >&2; exit 1;;
        image) echo 'No such image' >&2; exit 1;;
        esac"""
    )

    async def pull_in_two_rounds():
        images = Images(find_engine(str(tmp_path / "engine")), offline=False)
        return [await asyncio.gather(*(images.get("a:1") for _ in range(3)), return_exceptions=True) for _ in range(2)]

    assert all("limits pulls" in str(error) for errors in asyncio.run(pull_in_two_rounds()) for error in errors)
    assert (tmp_path / "pulled").read_text() == "\n\n"


def test_without_cgroups_the_box_meters_itself():
    engine = described("docker", DOCKER)
    base = ContainerBase(Image.inspected({"Id": "b", "Config": {"Env": ["LD_PRELOAD=theirs.so"]}}), ["/ld.so"])
    told = list(arguments.for_agent(engine, base, BoxSpec(cpus=1), is_gvisor=False, has_quotas=engine.may_have_quotas))
    assert not [flag for flag in told if flag.startswith(("--memory", "--pids", "--cpus", "--storage"))]
    description = json.loads(told[-1].removeprefix("--env=EVALPLANE_BOX="))
    assert description["meter"] and description["environment"]["LD_PRELOAD"] == "theirs.so"
    assert "--env=LD_PRELOAD=" in told


def test_mounts_below_a_folder_are_read_only_too():
    told = read_only({"/a,b": Path("/dev")})
    assert told[0] == '--mount=type=bind,source=/dev,"target=/a,b",readonly'
    assert '--mount=type=bind,source=/dev/pts,"target=/a,b/pts",readonly' in told


@pytest.mark.parametrize(("script", "patience"), [("exec sleep 60", 0), ("setsid sleep 60 & wait", 30)])
def test_a_tethered_command_ends_with_its_owner(script, patience):
    command = [sys.executable, build_watchdog.__file__, "0", "60", str(patience), "sh", "-c", script]
    done = subprocess.run(command, input=b"", capture_output=True, timeout=25, check=False)
    assert done.returncode == build_watchdog.TIMED_OUT
