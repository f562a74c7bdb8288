"""Runs the gesso command as a user would."""

import json
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PROGRESS = ("gesso: downloading ", "gesso: read ")


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    def skip_if_hub_is_unavailable(self):
        """Any other failure, such as a wrong checksum, fails the test."""
        if self.status == 1 and re.search(r"OFFLINE|the connection to|refused \(|\(404\)|try again later", self.err):
            pytest.skip(self.err.splitlines()[-1])
        assert self.status == 0, self.err


@dataclass
class Gesso:
    program: Path
    env: dict

    def command(self, *arguments):
        return [self.program, *(a if isinstance(a, bytes) else str(a) for a in arguments)]

    def run(self, *arguments, stdin=b"", status=0, timeout=120, **env):
        """Checks the exit status, unless `status` is None. Other keywords set environment variables."""
        data = stdin.encode() if isinstance(stdin, str) else stdin
        done = subprocess.run(
            self.command(*arguments), input=data, capture_output=True, env=self.env | env, timeout=timeout
        )
        result = Result(done.returncode, done.stdout.decode(), done.stderr.decode())
        assert status in (None, result.status), f"exit status {result.status}: {result.err}"
        return result

    def fails(self, *arguments, status=1, **options):
        """Expects no result and one line of error, after any progress. Gives that line."""
        result = self.run(*arguments, status=status, **options)
        lines = [line for line in result.err.splitlines() if not line.startswith(PROGRESS)]
        assert result.out == ""
        assert len(lines) == 1 and lines[0].startswith("gesso: "), result.err
        return lines[0]

    def start(self, *arguments, **options):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(self.command(*arguments), env=self.env, **(pipes | options))
