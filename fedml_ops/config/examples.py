"""The example files that ship with the package."""

import shutil
from pathlib import Path

from fedml_ops.common.errors import writing

_PACKAGE = Path(__file__).parent.parent
_KINDS = ("pipelines", "search_spaces", "policies", "requirements", "notebooks")


def init(folder: Path | str = ".") -> list[Path]:
    """Writes the examples into `folder` and returns the new files. No file is overwritten."""
    # A wheel carries them inside the package, and a checkout beside it.
    source = _PACKAGE / "examples" if (_PACKAGE / "examples").is_dir() else _PACKAGE.parent
    written = []
    found = (path for kind in _KINDS for path in (source / kind).rglob("[!.]*"))
    for example in sorted(path for path in found if _is_example(path)):
        target = Path(folder) / example.relative_to(source)
        if not target.exists():
            with writing(target):
                target.parent.mkdir(parents=True, exist_ok=True)
                written.append(Path(shutil.copyfile(example, target)))
    return written


def _is_example(path: Path) -> bool:
    return path.suffix in (".yaml", ".ipynb") and path.parent.name != ".ipynb_checkpoints"
