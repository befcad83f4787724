"""Follows stored paths after the folder that holds `FEDML_OPS_HOME` was moved."""

import json
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from fedml_ops.config.settings import Settings
from fedml_ops.durable import write_durably

_FILE = "moves.json"


def note_move(earlier: Path, home: Path) -> None:
    homes = dict.fromkeys([str(earlier), *_earlier_homes(home)])
    write_durably(home / _FILE, json.dumps({"format_version": 1, "homes": list(homes)}).encode())


def moved(name: Path | str) -> str:
    """Where a file is that has gone from its absolute path along with the home; or else `name`."""
    path = Path(name)
    if path.is_absolute() and not path.exists():
        home = Settings.load().home
        for earlier in map(Path, _earlier_homes(home)):
            pairs = zip(reversed(earlier.parts[1:]), reversed(home.parts[1:]), strict=False)
            unchanged = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
            was, now = (each.parents[max(0, unchanged - 1)] for each in (earlier, home))
            if path.is_relative_to(was) and (found := now / path.relative_to(was)).exists():
                return str(found)
    return str(name)


def _earlier_homes(home: Path) -> list[str]:
    with suppress(OSError, ValueError, KeyError):
        return list(json.loads((home / _FILE).read_bytes())["homes"])
    return []
