"""The example files that ship with the package."""

import json
import shutil
import sys
from pathlib import Path
from string import Template

from pydantic import TypeAdapter

from fedml_ops.common.errors import InputError, writing
from fedml_ops.common.schema import SiteName

_PACKAGE = Path(__file__).parent.parent
_KINDS = ("pipelines", "search_spaces", "policies", "requirements", "notebooks")


def init(folder: Path | str = ".", *, site: str | None = None) -> list[Path]:
    """Writes the examples into `folder` and returns the new files. No file is overwritten.

    With `site`, it writes that site's own file and a systemd unit for it instead.
    """
    if site is not None:
        return _site_files(Path(folder).expanduser(), site)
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


def _site_files(folder: Path, site: str) -> list[Path]:
    try:
        name = TypeAdapter(SiteName).validate_python(site)
    except ValueError:
        raise InputError(f"{site!r} cannot name a site. Use its name in the pipeline.") from None
    values = {
        "name": json.dumps(name, ensure_ascii=False),
        "folder": str(folder.resolve()).replace("%", "%%"),
        "python": sys.executable.replace("%", "%%"),
    }
    written = []
    for template in sorted((Path(__file__).parent / "site_files").iterdir()):
        if not (target := folder / template.name).exists():
            with writing(target):
                folder.mkdir(parents=True, exist_ok=True)
                text = Template(template.read_text("utf-8")).safe_substitute(values)
                target.write_text(text, "utf-8")
            written.append(target)
    return written


def _is_example(path: Path) -> bool:
    return path.suffix in (".yaml", ".ipynb") and path.parent.name != ".ipynb_checkpoints"
