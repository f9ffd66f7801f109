"""A script: become the command given, whose new files only this user can open.

Triton's Python backend passes every picture through files in /dev/shm. A umask does not keep them private,
because Boost calls `fchmod` to make each one readable by all. Changing the mode back is too late for a reader
who has opened it meanwhile. So a seccomp filter has that one call do nothing.
"""

import ctypes
import os
import struct
import sys

# For each processor: its AUDIT_ARCH, and the numbers of fchmod and seccomp.
_SYSTEM_CALLS = {"x86_64": (0xC000003E, 91, 317), "aarch64": (0xC00000B7, 52, 277)}
_BOOSTS_MODE = 0o644

# From linux/prctl.h, linux/seccomp.h and linux/bpf_common.h.
_PR_SET_NO_NEW_PRIVS = 38
_SET_MODE_FILTER = 1
_FLAG_SPEC_ALLOW = 4  # or kernels before 5.16 slow the process down, as they do a sandbox
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_NUMBER_AT, _ARCHITECTURE_AT, _SECOND_ARGUMENT_AT = 0, 4, 24
_SKIP_THE_CALL, _ALLOW = 0x00050000, 0x7FFF0000


def _keep_new_files_private() -> None:
    """Where the kernel takes no filter, the backend still closes each file as its worker starts."""
    os.umask(0o077)
    architecture, fchmod, seccomp = _SYSTEM_CALLS[os.uname().machine]
    conditions = {_ARCHITECTURE_AT: architecture, _NUMBER_AT: fchmod, _SECOND_ARGUMENT_AT: _BOOSTS_MODE}
    steps = []
    for offset, value in conditions.items():
        steps += [(_LOAD, 0, 0, offset), (_JUMP_IF_EQUAL, 1, 0, value), (_RETURN, 0, 0, _ALLOW)]
    steps.append((_RETURN, 0, 0, _SKIP_THE_CALL))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    libc = ctypes.CDLL(None)
    libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    libc.syscall(*map(ctypes.c_long, (seccomp, _SET_MODE_FILTER, _FLAG_SPEC_ALLOW)), program)


if __name__ == "__main__":
    _keep_new_files_private()
    os.execv(sys.argv[1], sys.argv[1:])
