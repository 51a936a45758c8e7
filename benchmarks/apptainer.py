"""The apptainer tier, run by an ordinary user. usage: python -m benchmarks.apptainer DATA [TASKS]"""

import json
import os
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import EVALPLANE, ROOT, Job, read_jsonl, scratch_folder, table, write_evidence
from benchmarks.tiers import SAMPLES, differing, verdicts
from evalplane.app.settings import Settings
from evalplane.app.stack.programs import Programs
from evalplane.sandbox import unprivileged
from testkit.agents import harbor_task
from testkit.engines import base_image_tar
from testkit.oci_registry import serve_images
from testkit.storage_support import program

METHOD = """\
{version} from conda-forge. Every command ran as user {user}, with no capabilities or subordinate ids. The image was
made from this machine's programs, and pulled from a registry on the loopback. No cluster was used."""


def run_as_user(scratch: Path, *arguments: object) -> str:
    environment = {
        "PATH": os.defpath,
        "EVALPLANE_HOME": str(scratch / "home"),
        "EVALPLANE_CACHE": str(Settings().cache),
        "EVALPLANE_APPTAINER": str(program("apptainer")),
        "EVALPLANE_APPTAINER_IMAGES": str(scratch / "images"),
        "APPTAINER_CONFIGDIR": str(scratch / "apptainer"),
        "APPTAINER_NO_HTTPS": "1",
    }
    needs = [ROOT, Path(sys.prefix), Path(sys.base_prefix), Settings().cache]
    options = {"env": environment, "stdout": subprocess.PIPE, "text": True}
    process = unprivileged.start([EVALPLANE, *map(str, arguments)], unprivileged.SERVER_UID, needs, **options)
    printed = str(process.communicate()[0])
    if process.returncode:
        sys.exit(f"{arguments} ended with {process.returncode}:\n{printed}")
    return printed


def checks(scratch: Path) -> str:
    found = json.loads(run_as_user(scratch, "doctor", "--containment", "--sandbox", "apptainer", "--json"))
    outcomes = [check["outcome"] for check in found["behaviour"]]
    contained = sum(check["ok"] for check in found["checks"])
    return (
        f"{contained} of {len(found['checks'])} contained. Of {len(outcomes)} checks "
        f"of behaviour, {outcomes.count('passed')} passed and {outcomes.count('not offered')} need a second user."
    )


def compare(job: Job, flags: list[str]) -> tuple[int, list[str]]:
    """Returns the number of trials, and those whose verdicts differ."""
    found = []
    for name in ("namespace", "apptainer"):
        run_as_user(job.scratch, *job.our_command("--sandbox", name, "--no-cache", *flags)[1:])
        found.append(verdicts(job))
    return len(found[0]), differing(found[1], found[0])


def harbor_statuses(scratch: Path, image: str) -> list[str]:
    task, statuses = harbor_task(scratch / "task", f'[environment]\ndocker_image = "{image}"\ncpus = 1'), []
    for solver in ("reference", "nop"):
        flags = ["--dataset", task, "--solver", solver, "--sandbox", "apptainer", "-o", scratch / solver]
        run_as_user(scratch, "run", "harbor", *flags)
        statuses += [trial["status"] for trial in read_jsonl(scratch / solver / "traces.jsonl")]
    return statuses


def main(data: Path, flags: list[str]) -> None:
    Programs(Settings()).install()
    version = subprocess.check_output([program("apptainer"), "--version"], text=True).strip()
    with scratch_folder() as scratch:
        unprivileged.hand_over(scratch, unprivileged.SERVER_UID)
        rows = [["`doctor --containment`", checks(scratch)]]
        with serve_images({"task": (base_image_tar(scratch / "root.tar").read_bytes(), {})}.get) as registry:
            statuses = harbor_statuses(scratch, f"{registry}/task:1")
        rows.append(
            ["A Harbor task in an image", "Its reference is `{}`, and doing nothing is `{}`.".format(*statuses)]
        )
        is_right = statuses == ["passed", "test_failure"]
        for name in SAMPLES:
            trials, others = compare(Job.from_data(data, "humaneval", name, scratch), flags)
            said = (
                f"Of {trials:,} trials, {len(others)} differ from `namespace` in status or reward. {', '.join(others)}"
            )
            rows.append([f"HumanEval+, `{name}`", said.strip()])
            is_right &= not others
    method = METHOD.format(
        version=version.replace("apptainer version", "Apptainer"), user=os.geteuid() or unprivileged.SERVER_UID
    )
    command = " ".join(["python -m benchmarks.apptainer DATA", *flags[1:]])
    write_evidence("apptainer", "The apptainer tier", command, method, table(["what ran", "result"], rows))
    if not is_right:
        sys.exit("a verdict is wrong")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), ["-n", sys.argv[2]] if len(sys.argv) > 2 else [])
