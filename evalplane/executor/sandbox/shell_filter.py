"""The system-call filter of a box with a shell. Unlike a graded program's it ends nothing, and leaves sockets."""

import errno
import socket
import struct
from functools import cache

from evalplane.standalone import seccomp

# Memory that no process maps would escape the limit. The rest are rarely used corners of the kernel.
_ABSENT = "memfd_create mq_open msgget semget shmget io_setup migrate_pages move_pages name_to_handle_at uselib"
# A network namespace does not hold every family: a VSOCK reaches the hypervisor.
_FAMILIES = (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK)


def _op(code: int, operand: int, if_true: int = 0, if_false: int = 0) -> bytes:
    return struct.pack("<HBBI", code, if_true, if_false, operand)


@cache
def build(machine: str) -> bytes:
    s = seccomp
    audit, column = s.ARCHITECTURES[machine]
    refused = {pair[column]: errno.EPERM for pair in s.FORBIDDEN.values()}
    refused |= {s.ABSENT[name][column]: errno.ENOSYS for name in _ABSENT.split()}
    program = [
        _op(s._LOAD, s._ARCHITECTURE),
        _op(s._JUMP_EQUAL, audit, 1, 0),
        _op(s._RETURN, s._KILL),
        _op(s._LOAD, s._NUMBER),
        _op(s._JUMP_AT_LEAST, s._FIRST_RECENT, 0, 1),
        _op(s._RETURN, s._FAIL | errno.ENOSYS),
        _op(s._JUMP_EQUAL, s.INSPECTED["clone"][column], 0, 4),
        _op(s._LOAD, s._ARGUMENTS),
        _op(s._JUMP_ANY_BIT, s._ANY_NEW_NAMESPACE, 0, 1),
        _op(s._RETURN, s._FAIL | errno.EPERM),
        _op(s._RETURN, s._ALLOW),
    ]
    for number, error in refused.items():
        if number is not None:
            program += [_op(s._JUMP_EQUAL, number, 0, 1), _op(s._RETURN, s._FAIL | error)]
    program += [_op(s._JUMP_EQUAL, s.NETWORK["socket"][column], 0, len(_FAMILIES) + 2), _op(s._LOAD, s._ARGUMENTS)]
    program += [_op(s._JUMP_EQUAL, family, len(_FAMILIES) - place) for place, family in enumerate(_FAMILIES)]
    return b"".join([*program, _op(s._RETURN, s._FAIL | errno.EAFNOSUPPORT), _op(s._RETURN, s._ALLOW)])
