"""The `apptainer` tier, on the real program from conda-forge."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from evalplane.app.disk_use import remove_environments
from evalplane.app.settings import Settings
from evalplane.app.tier_choice import make_tier, try_tier
from evalplane.domain.boxes import MIB, Build
from evalplane.domain.errors import InfraFault, StopRun
from evalplane.domain.limits import Limits
from evalplane.domain.runtimes import Runtime
from evalplane.executor.conformance.files import make_tar
from evalplane.executor.conformance.fixtures import output
from evalplane.sandbox import unprivileged
from evalplane.sandbox.apptainer import tier as apptainer_tier
from evalplane.sandbox.apptainer.images import HostFolders
from testkit.agents import harbor_task
from testkit.box_support import in_a_loop, opened
from testkit.engines import base_image_tar
from testkit.oci_registry import serve_images
from testkit.support import EVALPLANE, ROOT, finish

CONFIG = {"Env": ["PATH=/usr/bin:/opt/own", "OWN=a $b"], "WorkingDir": "/app", "Entrypoint": ["env"]}


@pytest.fixture(scope="module")
def registry(apptainer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    images = {
        "task": (base_image_tar(folder / "root.tar").read_bytes(), CONFIG),
        "agent": (make_tar({"file": b""}).read(), {"User": "agent"}),
    }
    with (
        serve_images(images.get) as address,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("EVALPLANE_APPTAINER_IMAGES", str(folder))
        patch.setenv("APPTAINER_CACHEDIR", str(folder / "cache"))
        patch.setenv("APPTAINER_CONFIGDIR", str(folder / "settings"))
        patch.setenv("APPTAINER_NO_HTTPS", "1")
        patch.setenv("NO_PROXY", "127.0.0.1")
        yield address


@pytest.fixture
def boxes(apptainer):
    return make_tier("apptainer", Settings())


@pytest.fixture
def open_folder():
    with tempfile.TemporaryDirectory(dir="/var/tmp") as made:
        os.chmod(made, 0o777)
        yield Path(made)


@pytest.mark.parametrize("only", ["reads a file", pytest.param("", marks=pytest.mark.long)])
def test_the_checks_pass_for_an_ordinary_user(apptainer, open_folder, uncovered, only):
    command = [*EVALPLANE, "doctor", "--containment", "--sandbox", "apptainer", "--only", only, "--json"]
    environment = {**os.environ, "EVALPLANE_HOME": str(open_folder / "home"), "EVALPLANE_CACHE": str(Settings().cache)}
    needs = [ROOT, Path(sys.prefix), Path(sys.base_prefix), Settings().cache]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    done = finish(unprivileged.start(command, unprivileged.SERVER_UID, needs, env=environment, **pipes))
    assert (done.code, len(done.json["checks"]) >= 3) == (0, True), done


@in_a_loop
async def test_neither_the_sites_settings_nor_the_users_reach_a_box(apptainer, open_folder, monkeypatch):
    site, shared = open_folder / "site", open_folder / "shared"
    for folder in (site / "bin", site / "etc/apptainer", shared):
        folder.mkdir(parents=True)
    shutil.copy(apptainer, site / "bin")  # It finds its settings by its own path.
    for part in ("lib", "libexec", "var", "etc/apptainer/capability.json"):
        (site / part).symlink_to(apptainer.parent.parent / part)
    settings = f"bind path = {shared}\nmount hostfs = yes\nallow pid ns = no\nallow ipc ns = no\nalways use nv = yes\n"
    (site / "etc/apptainer/apptainer.conf").write_text(settings)
    facts = subprocess.run([site / "bin/apptainer", "buildcfg"], capture_output=True, text=True, check=True).stdout  # noqa: ASYNC221
    assert f"APPTAINER_CONF_FILE={site}/etc/apptainer/apptainer.conf" in facts
    monkeypatch.setenv("EVALPLANE_APPTAINER", str(site / "bin/apptainer"))
    for name in ("APPTAINER_BIND", "SINGULARITY_BINDPATH", "APPTAINER_HOME", "APPTAINERENV_KEY", "HOST_KEY"):
        monkeypatch.setenv(name, str(shared))
    async with opened(make_tier("apptainer", Settings())) as box:
        assert str(shared) not in await output(box, "env; cat /proc/mounts")
        assert await output(box, f"ls -d {shared} /sys /etc/resolv.conf 2>/dev/null; echo $PPID; uname -n") == "1\nbox"
        for kind in ("net", "ipc", "pid"):
            assert await output(box, f"readlink /proc/self/ns/{kind}") != os.readlink(f"/proc/self/ns/{kind}")


def test_a_mount_that_was_not_asked_for_stops_the_run(boxes, open_folder, monkeypatch):
    monkeypatch.setattr(apptainer_tier, "ISOLATION", f"{apptainer_tier.ISOLATION} --bind={open_folder}:/more")
    with pytest.raises(StopRun, match="Apptainer has mounted /more, which a box must not have"):
        try_tier(boxes, Limits())


def test_a_harbor_task_runs_in_an_image_from_a_registry(cli, here, registry):
    harbor_task(here.path / "task", f'[environment]\ndocker_image = "{registry}/task:1"\ncpus = 1')
    done = cli("run", "harbor", "--dataset", "task", "--solver", "reference", "--sandbox", "apptainer", "-o", "out")
    assert [trial["status"] for trial in here.traces("out")] == ["passed"], done
    (pinned,) = json.loads((here.path / "out/run.json").read_text())["manifest"]["agents"]["images"].values()
    assert pinned.startswith(f"{registry}/task:1#sif-sha256:")


@in_a_loop
async def test_a_box_has_its_images_settings_and_keeps_to_its_limits(registry, boxes):
    image = await boxes.pin(f"{registry}/task:1")
    async with opened(boxes, image=image, cpus=1, disk=8 * MIB) as box:
        assert (box.folder, box.image.entrypoint, box.has_root) == ("/app", ("env",), False)
        assert await output(box, 'echo "$OWN"; id -u; env | grep -ciE "apptainer|singularity"; :') == "a $b\n0\n0"
        assert "/opt/own" in await output(box, "echo $PATH")
        assert (await output(box, "grep Cpus_allowed_list /proc/self/status")).split()[1].isdecimal()
        await output(box, "echo changed > /usr/bin/yes && chown 1000:1000 /usr/bin/yes")
        assert (await box.exec("head -c 9000000 /dev/zero > /tmp/large")).exit_code == 1
        assert await output(box, "for p in /.evalplane /evalplane /dev; do [ -w $p ] && echo $p; done; :") == ""
        with pytest.raises(InfraFault, match="has one user"):
            await box.exec("true", user="agent")
    async with opened(boxes, image=image) as box:
        assert await output(box, "yes | head -n 1") == "y"
    with pytest.raises(InfraFault, match="is not the file that the run was started with"):
        async with opened(boxes, image=image[:-8] + "0" * 8):
            pass


@in_a_loop
async def test_what_cannot_be_honoured_is_refused(registry, boxes):
    refusals = {
        "whole cores, and not to 0.5": {"cpus": 0.5},
        "cannot build an image from a Dockerfile": {"image": Build("digest", None)},
        "runs as the user agent": {"image": f"{registry}/agent:1"},
        "is not an image's name": {"image": "/etc/image.sif"},
        "should be at .*localhost/own/1.sif": {"image": "localhost/own:1"},
        "cannot be pulled": {"image": f"{registry}/absent:1"},
    }
    for said, spec in refusals.items():
        with pytest.raises((InfraFault, StopRun), match=said):
            async with opened(boxes, **spec):
                pass


@pytest.mark.long
def test_programs_and_agents_run_in_the_operators_sif_file(cli, apptainer, open_folder, monkeypatch):
    shutil.unpack_archive(base_image_tar(open_folder / "root.tar", python=True), open_folder / "root")
    subprocess.run(
        [apptainer, "-q", "build", open_folder / "own.sif", open_folder / "root"],
        env={"PATH": str(apptainer.parent)},
        check=True,
    )
    monkeypatch.setenv("EVALPLANE_APPTAINER_IMAGE", str(open_folder / "own.sif"))
    done = cli("run", "starter", "-n", 2, "--solver", "reference", "--sandbox", "apptainer", "--json")
    assert (done.code, done.json["counts"]) == (0, {"passed": 2}), done
    done = cli("doctor", "--containment", "--sandbox", "apptainer")
    assert done.code == 0, done


@pytest.mark.parametrize(
    "language", ["javascript", *(pytest.param(name, marks=pytest.mark.long) for name in ("cpp", "java"))]
)
def test_a_language_passes_its_self_test(apptainer, language):
    boxes = make_tier("apptainer", Settings(), None, Runtime.named(language))
    assert language in boxes.language_folders()
    assert try_tier(boxes, Limits()).proof["engine"] == "Apptainer 1.4.5"


@pytest.mark.parametrize(
    ("script", "said"),
    [
        (None, "which is not on the PATH"),
        ("echo PACKAGE_NAME=singularity-ce", "does not answer as Apptainer does"),
        ("echo PACKAGE_NAME=apptainer; echo APPTAINER_SUID_INSTALL=1", "is a setuid installation"),
    ],
)
def test_an_unusable_apptainer_is_refused_with_the_cure(programs, tmp_path, monkeypatch, script, said):
    if script:
        (tmp_path / "apptainer").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "apptainer").chmod(0o755)
    monkeypatch.setenv("EVALPLANE_APPTAINER", str(tmp_path / "apptainer"))
    with pytest.raises(StopRun, match=f"{said}.*conda-forge"):
        try_tier(make_tier("apptainer", Settings()), Limits())


def test_a_folder_that_was_not_finished_is_made_again(tmp_path):
    def interrupted(folder):
        (folder / "half").touch()
        raise KeyboardInterrupt

    folders = HostFolders(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        folders.get("image", "key", interrupted)
    made = folders.get("image", "key", lambda folder: (folder / "whole").touch())
    assert (os.listdir(made), folders.get("image", "key", interrupted)) == (["whole"], made)


def test_gc_removes_an_unpacked_image_unless_a_tier_holds_it(tmp_path):
    def fill(folder):
        (folder / "file").write_bytes(b"x" * 8192)

    settings = Settings(home=tmp_path / "home", cache=tmp_path / "cache")
    finished, running = (HostFolders(settings.home / "apptainer") for _ in range(2))
    unused, used = finished.image("1", "unused.sif", fill), running.image("2", "used.sif", fill)
    finished.release()
    assert remove_environments(settings, 86400, dry_run=False) == []
    assert len(remove_environments(settings, 0, dry_run=True)) == 2 and unused.exists()
    (size,) = remove_environments(settings, 0, dry_run=False)
    assert size >= 8192 and [(image.folder, image.name) for image in running.images()] == [(used, "used.sif")]
    assert os.listdir(running.image("1", "unused.sif", fill)) == ["file"]
    running.release()
