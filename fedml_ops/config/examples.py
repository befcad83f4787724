"""The example files that ship with the package."""

import shutil
from pathlib import Path

from fedml_ops.errors import writing

_PACKAGE = Path(__file__).parent.parent
_KINDS = ("pipelines", "search_spaces", "policies", "requirements")


def init(folder: Path | str = ".") -> list[Path]:
    """Writes the examples into `folder` and returns the new files. No file is overwritten."""
    # A wheel carries them inside the package, and a checkout beside it.
    source = _PACKAGE / "examples" if (_PACKAGE / "examples").is_dir() else _PACKAGE.parent
    written = []
    for example in sorted(path for kind in _KINDS for path in (source / kind).rglob("*.yaml")):
        target = Path(folder) / example.relative_to(source)
        if not target.exists():
            with writing(target):
                target.parent.mkdir(parents=True, exist_ok=True)
                written.append(Path(shutil.copyfile(example, target)))
    return written
