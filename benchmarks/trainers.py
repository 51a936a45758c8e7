"""Trainers' own code against a live server: veRL, TRL and the sandbox-fusion client, in an environment of their own.

usage: python -m benchmarks.trainers
"""

import json
import os
import subprocess
import sys

from benchmarks.harness import ROOT, scratch_folder, table, write_evidence
from testkit.servers import ServerProcess

ENVIRONMENT = ROOT / "build" / "trainers"
PYTHON = ENVIRONMENT / "bin" / "python"

# veRL's own list of needs is for training on GPUs. These are what its reward code imports.
INSTALLS = (
    "torch==2.13.0",
    "trl sandbox-fusion ray tensordict omegaconf hydra-core codetiming pillow peft torchdata pylatexenc cachetools",
    "--no-deps verl",
)

ABOUT = """\
The trainers' environment has no evalplane. It downloads `evalplane_rewards.py` from a live server, and has a token
of the role `reward`. veRL's trainer itself needs GPUs and was not run: its reward code was.

TRL trains a GPT-2 of two small layers and random weights, whose few tokens are whole lines of Python, so that some
completions are right and some are not. Each reward is compared with one that is worked out from the text."""


def install() -> None:
    marker = ENVIRONMENT / "installed"
    if not marker.exists() or marker.read_text() != repr(INSTALLS):
        subprocess.run([sys.executable, "-m", "venv", ENVIRONMENT], check=True)
        for packages in INSTALLS:
            subprocess.run([PYTHON, "-m", "pip", "install", "--quiet", "--no-compile", *packages.split()], check=True)
        marker.write_text(repr(INSTALLS))


def main() -> None:
    install()
    with scratch_folder() as folder, ServerProcess(folder / "server", "--no-workers", "--reward-boxes", 2) as server:
        given = {"EVALPLANE_SERVER": server.url, "EVALPLANE_TOKEN": server.token("reward"), "HF_HUB_OFFLINE": "1"}
        script = ROOT / "benchmarks" / "trainer_checks.py"
        subprocess.run([PYTHON, "-P", script], cwd=folder, env={**os.environ, **given}, check=True)
        found = json.loads((folder / "results.json").read_text())
        steps = sorted({summary.labels["step"] for summary in server.admin.rewards.list({"experiment": "trl"})})
        found["rows"].append(["the server", "steps under which TRL's rewards are recorded", ["0", "1"], steps])
        is_logged = given["EVALPLANE_TOKEN"][-64:] in (server.folder / "log").read_text()
        found["rows"].append(["the server", "the token is in its log", False, is_logged])
    rows = [
        [who, what, f"`{got}`", "yes" if got == wanted else f"**no**: `{wanted}`"]
        for who, what, wanted, got in found["rows"]
    ]
    versions = ", ".join(f"{name} {version}" for name, version in found["versions"].items())
    results = table(["whose code", "check", "result", "as expected"], rows)
    write_evidence("trainers", "Trainers' own code", "make trainers", ABOUT, f"Versions: {versions}.", results)
    sys.exit(any(row[-1] != "yes" for row in rows))


if __name__ == "__main__":
    main()
