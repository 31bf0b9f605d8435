"""MLflow stores absolute paths. After the working folder has moved, these are put right."""

import sqlite3
from contextlib import closing
from itertools import product
from pathlib import Path
from urllib.parse import unquote, urlsplit

from unshard.registry.address import ARTIFACTS, DATABASE

_PATH_COLUMNS = [
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "storage_location"),
]


def follow_move(folder: Path) -> None:
    if not (folder / DATABASE).is_file():
        return
    here = folder / ARTIFACTS
    with closing(sqlite3.connect(folder / DATABASE, timeout=60)) as database, database:
        moves = [(old.as_uri(), here.as_uri()) for old in _earlier_places(database, here)]
        moves += [(unquote(urlsplit(old).path), str(here)) for old, _ in moves]
        for (old, new), (table, column) in product(moves, _PATH_COLUMNS):
            database.execute(
                f"update {table} set {column} = :new || substr({column}, length(:old) + 1) "
                f"where instr({column} || '/', :old || '/') = 1",
                {"new": new, "old": old},
            )


def _earlier_places(database: sqlite3.Connection, here: Path) -> set[Path]:
    """Those that are gone, or whose runs lie here too. Another project may share the database."""
    if not database.execute("select 1 from sqlite_master where name = 'logged_models'").fetchone():
        return set()
    rows = database.execute(
        "select artifact_location, run_uuid from experiments left join runs using (experiment_id) "
        "where artifact_location like ? and artifact_location != ?",
        [f"file:%/{ARTIFACTS}", here.as_uri()],
    )
    places = ((Path(unquote(urlsplit(address).path)), str(run)) for address, run in rows)
    return {old for old, run in places if (here / run).is_dir() or not old.parent.exists()}
