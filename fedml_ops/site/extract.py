"""A real site's records, which it reads again when they may have changed."""

from collections.abc import Callable
from contextlib import suppress

from fedml_ops.config.data import is_file_location
from fedml_ops.config.federation import SiteFile
from fedml_ops.config.settings import Settings
from fedml_ops.site.local import LocalSites
from fedml_ops.tasks import task_of


class Extract:
    """Raises `InputError` if the records cannot be read."""

    def __init__(self, file: SiteFile, settings: Settings, say: Callable[[str], None]) -> None:
        self._file, self._settings, self._say = file, settings, say
        self._edition: object = None
        self.refresh()

    def refresh(self) -> bool:
        """Says whether it read them. Of a query, a folder or a file on S3, it always does."""
        file, edition = self._file, self._edition_now()
        if edition and edition == self._edition:
            return False
        self.local = LocalSites(
            file.data_config,
            self._settings,
            task=task_of(file),
            sites_per_person=file.sites_per_person,
        )
        self._edition, size = edition, self.local.sizes[file.name]
        self._say(
            f"Site {file.name}: {size.train:,} units for training, "
            f"{size.validation:,} for validation."
        )
        for note in self.local.notes:
            self._say(note)
        return True

    def _edition_now(self) -> object:
        paths = self._file.data_config.private_files
        with suppress(OSError):
            if all(is_file_location(path) and path.is_file() for path in paths):
                stats = (path.stat() for path in paths)
                return [(stat.st_ino, stat.st_size, stat.st_ctime_ns) for stat in stats]
        return None
