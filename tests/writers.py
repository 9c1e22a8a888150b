"""Runs in a guest. Three writers change files as standard input tells them, and answer once that is durable.

An order is a line of JSON: the writer's name, and the new contents of some of its files or rows, in
hexadecimal. Null deletes one. The first line of output is all that the disk held at the start.
"""

import json
import os
import sqlite3
import sys
import threading
from contextlib import closing
from pathlib import Path

HOME = Path("/srv/writers")
OUTPUT = threading.Lock()


def say(answer):
    with OUTPUT:
        print(json.dumps(answer), flush=True)


def sync_directory(path):
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


def write(path, contents):
    with path.open("wb") as file:
        file.write(bytes.fromhex(contents))
        file.flush()
        os.fsync(file.fileno())


def files(changes):
    for name, contents in changes.items():
        if contents is None:
            (HOME / name).unlink()
        else:
            write(HOME / name, contents)
    sync_directory(HOME / "files")


def renames(changes):
    for name, contents in changes.items():
        write(HOME / "draft", contents)
        (HOME / "draft").rename(HOME / name)
    sync_directory(HOME / "renames")


def database():
    connection = sqlite3.connect(HOME / "rows.db")
    connection.execute("pragma synchronous = extra")
    connection.execute("create table if not exists rows (name primary key, contents)")
    return closing(connection)


def rows(changes):
    with database() as connection, connection:
        connection.executemany("replace into rows values (?, ?)", changes.items())


def everything():
    Path("/proc/sys/vm/drop_caches").write_text("3")
    found = {str(path.relative_to(HOME)): path.read_bytes().hex() for path in HOME.glob("*/*")}
    with database() as connection:
        assert connection.execute("pragma integrity_check").fetchall() == [("ok",)]
        return found | dict(connection.execute("select * from rows"))


def obey(writer, changes):
    try:
        {"files": files, "renames": renames, "rows": rows}[writer](changes)
        say({"writer": writer})
    except (OSError, sqlite3.Error) as error:
        say({"writer": writer, "error": str(error)})


if not HOME.exists():
    for directory in ("files", "renames"):
        (HOME / directory).mkdir(parents=True)
    os.sync()
say(everything())
for line in sys.stdin:
    threading.Thread(target=obey, args=json.loads(line)).start()
