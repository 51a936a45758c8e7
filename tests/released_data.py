"""What version 0.1 really wrote: run folders, their bundles, and their store. See released_runs/make.py."""

import hashlib
import json
import shutil
import zipfile

import psycopg

from evalplane.control_plane.bucket import Objects
from evalplane.domain.failures import OutageTimer
from testkit.support import ROOT

RUNS = ROOT / "tests/released_runs"
IDS = json.loads((RUNS / "ids.json").read_text())
FINISHED = ["samples", "model", "regrade", "contest"]
UNFINISHED = ["half-model", "half-capped", "half-contest", "half-authored", "half-harbor", "refused"]


def restore(url, bucket):
    """Into an empty database and prefix, at schema 0006."""
    objects = Objects(bucket, OutageTimer(30))
    with zipfile.ZipFile(RUNS / "store.zip") as archive, psycopg.connect(url) as connection:
        connection.execute(archive.read("database.sql").decode())
        for key in set(archive.namelist()) - {"database.sql"}:
            objects.write(key, archive.read(key))
    objects.close()


def copy_folder(name, target="out"):
    return shutil.copytree(RUNS / name, target)


def released_json(name, file):
    return json.loads((RUNS / name / file).read_text())


def root_digest(bundle):
    with zipfile.ZipFile(bundle) as archive:
        return hashlib.sha256(archive.read("SHA256SUMS")).hexdigest()
