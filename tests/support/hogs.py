"""The hogs of bench/hogs.py, for tests."""

import runpy

from support.serving import ROOT

_hogs = runpy.run_path(str(ROOT / "bench" / "hogs.py"))
MEMORY, TIME, white_png = _hogs["MEMORY"], _hogs["TIME"], _hogs["white_png"]


def send(server, hog):
    """Gives the socket, for `receive` or to be closed."""
    connection = server.connect()
    connection.sendall(_hogs["request_bytes"](hog))
    return connection
