"""A wiki in a test's home: its files, its saved chats, and synthesis with the test as the model."""

import json
import re
import sqlite3
import subprocess
import uuid
from contextlib import closing
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

STARTER = """\
# Sourdough Starter
*Part of a series on [[Baking]].*

```info
kind: project
type: culture
aliases: starter, levain
```

**Sourdough Starter** is the rye culture that the user keeps for weekly bread.

## Feeding
The user feeds it daily with [[Rye_Flour|rye flour]].[^1]

### In winter (Über-cold!)
```sh
# no heading, and no [[Oven]]
```

## See also
- [[Rye_Flour]]

## References
[^1]: `conv:3f9a12bc` (2026-03-02, chat) — Starter keeps collapsing
"""


def faithful(prompt):
    """A model for chats whose user says lines such as "Oven / Heat / It is hot.": a subject, a section, a fact."""
    facts = re.findall(r"^> (?:User: )?([^/\n:]+) / (.*) / (.*)$", prompt, re.M)
    if "What are the keywords" in prompt:
        return "\n".join(dict.fromkeys(name for name, _, _ in facts)) or "NONE"
    if prompt.startswith("These are notes"):
        return "Lately: " + re.findall(r"^> (.*)", prompt, re.M)[-1]
    title = re.search(r'about "(.*?)"', prompt)[1].lower()
    return next((f"{part}\n{fact}" for name, part, fact in facts if name.lower().split()[-1] in title), "NONE")


@dataclass
class Run:
    status: int = 0
    error: str = ""
    events: list = field(default_factory=list)
    prompts: list = field(default_factory=list)

    @property
    def log(self):
        return "\n".join(event["message"] for event in self.events if event["type"] == "log")

    def counts(self, *names):
        return tuple(self.events[-1][name] for name in names)


class Wiki:
    def __init__(self, gesso):
        self.gesso, self.home = gesso, Path(gesso.env["GESSO_HOME"])
        self.root, self.chats = self.home / "wiki", 0
        gesso.env.pop("GESSO_WIKI", None)
        gesso.run("memory", "init")

    def git(self, *arguments):
        command = ["git", "-C", self.root, "-c", "user.name=user", "-c", "user.email=user@localhost", *arguments]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    def subjects(self):
        return self.git("log", "--reverse", "--format=%s").splitlines()

    def path(self, stem):
        return self.root / "articles" / f"{stem}.md"

    def write(self, stem, text):
        self.path(stem).write_bytes(text.encode() if isinstance(text, str) else text)

    def read(self, stem):
        return self.path(stem).read_bytes().decode()

    def articles(self):
        return {path.name: path.read_bytes() for path in (self.root / "articles").iterdir()}

    def sql(self, statement, *values):
        if not (self.home / "gesso.db").exists():
            self.gesso.run("evals")
        with closing(sqlite3.connect(self.home / "gesso.db")) as store, store:
            store.executescript("PRAGMA foreign_keys = ON; PRAGMA synchronous = OFF")
            return store.execute(statement, values).fetchall()

    def say(self, date, text, chat=None, title=None, reply="Noted."):
        """Saves an exchange, in a new chat unless one is given. The first chat's id begins 00000001, and so on."""
        ms = int(datetime.fromisoformat(f"{date}T12:00:00+00:00").timestamp() * 1000)
        if not chat:
            self.chats += 1
            chat = f"{self.chats:08x}{str(uuid.uuid4())[8:]}"
            self.sql("INSERT INTO chats (id, title, created_at, updated_at) VALUES (?, ?, ?, ?)", chat, title, ms, ms)
        insert = (
            "INSERT INTO messages (chat, role, ts, text, details_json, parent)"
            " SELECT ?1, ?2, ?3, ?4, '{}', coalesce(max(id), 0) FROM messages WHERE chat = ?1 AND NOT hidden"
        )
        for role, said in [("user", text), ("assistant", reply)]:
            self.sql(insert, chat, role, ms, said)
        return chat

    def synthesize(self, model=faithful, kill_at=0, limit=20, on_event=None, status=0):
        """See tests/tools/synthesize.c. The run is killed at an event for which `on_event` is true."""
        command = [self.gesso.program.parent / "tests" / "synthesize", str(kill_at), str(limit)]
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        run = Run()
        with subprocess.Popen(command, env=self.gesso.env, encoding="utf-8", **pipes) as process:
            for event in map(json.loads, process.stdout):
                asked = event["type"] == "prompt"
                (run.prompts if asked else run.events).append(event["text"] if asked else event)
                if on_event and on_event(event):
                    process.kill()
                    break
                print(json.dumps(model(event["text"]) if asked else None), file=process.stdin, flush=True)
            run.error = process.stderr.read()
        run.status = process.returncode
        assert status in (None, run.status), run.error
        return run
