"""What a watcher has done, kept so that a restart repeats nothing."""

import json
import secrets
import sqlite3
from pathlib import Path
from typing import Any, Literal

from rlexport.errors import Error
from rlexport.storage.fetching import shown_as
from rlexport.storage.stores import Location

Kind = Literal["checkpoint", "evaluation", "point", "version"]
LEDGER_FILE = "ledger.sqlite"


class StateStore:
    """A watcher's records, by kind and key.

    SQLite gives writes that survive a kill, and a lock that ends with its process, on every system.
    """

    def __init__(self, file: Path) -> None:
        self._file = file
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            self._database = sqlite3.connect(file, timeout=0.5, isolation_level=None)
        except (OSError, sqlite3.Error) as error:
            raise Error("io", f"{file} can't be written: {error}.") from error
        try:
            self._run("PRAGMA locking_mode = EXCLUSIVE")
            self._run("BEGIN EXCLUSIVE")
            self._run("CREATE TABLE IF NOT EXISTS done (kind, key, value, PRIMARY KEY (kind, key))")
            self._run("COMMIT")
        except Error:
            self.close()
            raise

    def get(self, kind: Kind, key: str) -> Any:
        rows = self._run("SELECT value FROM done WHERE kind = ? AND key = ?", kind, key)
        return json.loads(rows[0][0]) if rows else None

    def every(self, kind: Kind) -> dict[str, Any]:
        rows = self._run("SELECT key, value FROM done WHERE kind = ?", kind)
        return {key: json.loads(value) for key, value in rows}

    def put(self, kind: Kind, key: str, value: Any) -> None:
        self._run("INSERT OR REPLACE INTO done VALUES (?, ?, ?)", kind, key, json.dumps(value))

    def save(self) -> None:
        """Make what was put survive this process. On a disk it does already."""

    def close(self) -> None:
        self._database.close()

    def _run(self, statement: str, *values: str) -> list[Any]:
        try:
            return self._database.execute(statement, values).fetchall()
        except sqlite3.Error as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                raise Error(
                    "exists", f"Another watcher holds {self._file}. Stop it, or choose another --name."
                ) from error
            damaged = error.sqlite_errorcode in (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CORRUPT)
            advice = " Delete it to start afresh: the published versions stay." if damaged else ""
            raise Error(
                "corrupt" if damaged else "io", f"{self._file} can't be used: {error}.{advice}"
            ) from error


class UploadedStateStore(StateStore):
    """The records of a watcher that publishes to a store. They are kept there too, so it may restart on any machine.

    A store has no locks. So each watcher writes its own token at the start, and stops when it finds another's.
    """

    def __init__(self, workspace: Location, folder: Path) -> None:
        self._ledger, self._owner = workspace / LEDGER_FILE, workspace / "owner"
        self._token, self._saved = secrets.token_hex(16).encode(), 0
        (folder / "owner").write_bytes(self._token)
        self._owner.upload(folder / "owner")
        self._ledger.download(folder / LEDGER_FILE)
        with shown_as(folder, workspace):
            super().__init__(folder / LEDGER_FILE)

    def save(self) -> None:
        if self._saved == self._database.total_changes:
            return
        if self._owner.read() not in (None, self._token):
            raise Error(
                "exists", f"Another watcher has taken over {self._ledger}. To run both, give one a --name."
            )
        self._ledger.upload(self._file)
        self._saved = self._database.total_changes
