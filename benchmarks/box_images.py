"""The images of the cluster in the jail, which can pull none. They are made from this machine's own files."""

import re
import tarfile

from benchmarks.kubelet import Cluster
from evalplane.sandbox.box_python import BoxPython
from testkit.engines import base_image_tar

BOX = "localhost/box:1"  # a shell, and the same Python as the namespace tier's
SHELL = "localhost/shell:1"  # root's, with no Python
USERS = "localhost/users:1"  # the same, with a user, a folder and a variable; loaded by hand, and so with no digest
BARE = "localhost/pause:1"  # one static program, and no C library

_UNUSED = re.compile(r"^runtime/(include|share|man|conda-meta)$|/(tests?|idlelib|pip|setuptools|tcl8.6|tk8.6)$|\.a$")


def add_images(cluster: Cluster, runtime: BoxPython) -> None:
    shell = base_image_tar(cluster.folder / "shell.tar")
    python = cluster.folder / "python.tar"
    with tarfile.open(python, "w") as archive:
        for place, source in runtime.mounts.items():
            name = re.sub(r"^/(usr/)?lib", "usr/lib", place).lstrip("/")
            archive.add(source, name, filter=lambda entry: None if _UNUSED.search(entry.name) else entry)
        private = tarfile.TarInfo("root")  # as in Debian's images
        private.type, private.mode = tarfile.DIRTYPE, 0o700
        archive.addfile(private)
    cluster.add_image(BOX, [shell, python], Env=["PATH=/runtime/bin:/usr/bin"])
    cluster.add_image(SHELL, [shell], Env=["PATH=/usr/bin"])
    cluster.add_image(USERS, [shell], is_pulled=False, User="agent", WorkingDir="/home/agent", Env=["FROM=the image"])
