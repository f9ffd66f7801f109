"""A script that sets up its own process, and then becomes the command that it is given.

It runs with `-I -S`, so it may import only the standard library.
"""

import ctypes
import os
import signal
import struct
import sys

PRIVATE_FILES, EXIT_WITH_PARENT = "--private-files", "--exit-with-parent"

# For each processor: its AUDIT_ARCH, and the numbers of fchmod and seccomp.
_SYSTEM_CALLS = {"x86_64": (0xC000003E, 91, 317), "aarch64": (0xC00000B7, 52, 277)}
_BOOSTS_MODE = 0o644

# From linux/prctl.h, linux/seccomp.h and linux/bpf_common.h.
_PR_SET_PDEATHSIG, _PR_SET_NO_NEW_PRIVS = 1, 38
_SET_MODE_FILTER = 1
_FLAG_SPEC_ALLOW = 4  # or kernels before 5.16 slow the process down, as they do a sandbox
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_NUMBER_AT, _ARCHITECTURE_AT, _SECOND_ARGUMENT_AT = 0, 4, 24
_SKIP_THE_CALL, _ALLOW = 0x00050000, 0x7FFF0000


def launcher_command(*options: str) -> list[str]:
    """The words to put before a command."""
    return [sys.executable, "-I", "-S", __file__, *options]


def _exit_with_parent() -> None:
    """Has Linux end this process when the thread that started it is gone, so no orphan holds the GPU."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


def _keep_new_files_private() -> None:
    """Triton's Python backend passes every picture through files in /dev/shm, which others must not read.

    A umask is not enough, because Boost calls `fchmod` to make each file readable by all. So a seccomp filter
    makes that one call do nothing. Where the kernel takes no filter, each worker fixes its file as it starts.
    """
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
    set_ups, command = (
        {PRIVATE_FILES: _keep_new_files_private, EXIT_WITH_PARENT: _exit_with_parent},
        sys.argv[1:],
    )
    while command[0] in set_ups:
        set_ups[command.pop(0)]()
    os.execv(command[0], command)
