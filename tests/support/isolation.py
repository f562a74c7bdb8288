"""A network namespace that has only loopback. As a program, it raises loopback and then runs its arguments."""

import fcntl
import os
import socket
import struct
import subprocess
import sys

UNSHARE = ["unshare", "--map-root-user", "--net"]


def isolated(*command):
    """The command, wrapped so that it runs in a namespace of its own. Skips the test where there can be none."""
    import pytest

    if subprocess.run([*UNSHARE, "true"]).returncode:
        pytest.skip("this system allows no network namespace")
    return [*UNSHARE, sys.executable, "-I", __file__, *command]


if __name__ == "__main__":
    set_flags, up = 0x8914, 1
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    with socket.socket() as handle:
        fcntl.ioctl(handle, set_flags, struct.pack("16sH14x", b"lo", up))
    os.execvp(sys.argv[1], sys.argv[1:])
