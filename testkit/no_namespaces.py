"""Runs a command that may make no namespace, as under Docker's default seccomp profile. No host setting changes.

usage: python testkit/no_namespaces.py [--no-landlock] COMMAND...
"""

import ctypes
import errno
import os
import struct
import sys

from evalplane.standalone.common import linux, seccomp

LOAD, JUMP_EQUAL, JUMP_ANY_BIT, RETURN = 0x20, 0x15, 0x45, 0x06
FAIL, ALLOW = 0x0005_0000, 0x7FFF_0000
CLONE3, LANDLOCK_CREATE_RULESET, NEW_NAMESPACES = 435, 444, 0x7E02_0000


def refuse_namespaces(*, and_landlock):
    column = seccomp.ARCHITECTURES[os.uname().machine][1]
    errors = {seccomp.FORBIDDEN["unshare"][column]: errno.EPERM, CLONE3: errno.ENOSYS}
    if and_landlock:
        errors[LANDLOCK_CREATE_RULESET] = errno.ENOSYS
    rules = [(LOAD, 0, 0, 0)]
    for number, error in errors.items():
        rules += [(JUMP_EQUAL, 0, 1, number), (RETURN, 0, 0, FAIL | error)]
    rules += [(JUMP_EQUAL, 0, 3, seccomp.INSPECTED["clone"][column]), (LOAD, 0, 0, 16)]
    rules += [(JUMP_ANY_BIT, 0, 1, NEW_NAMESPACES), (RETURN, 0, 0, FAIL | errno.EPERM), (RETURN, 0, 0, ALLOW)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("<HBBI", *rule) for rule in rules))
    program = ctypes.create_string_buffer(struct.pack("HP", len(rules), ctypes.addressof(code)))
    linux.prctl(linux.PR_SET_NO_NEW_PRIVS, 1)
    linux.prctl(linux.PR_SET_SECCOMP, 2, ctypes.addressof(program))


if __name__ == "__main__":
    refuse_namespaces(and_landlock=sys.argv[1] == "--no-landlock")
    command = [word for word in sys.argv[1:] if word != "--no-landlock"]
    os.execv(command[0], command)
