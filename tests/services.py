"""Real servers for tests, each on a free loopback port and in a folder of its own."""

import os
import secrets
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support import free_port, program


@pytest.fixture(scope="session")
def new_database():
    """Makes an empty database on a PostgreSQL server of this session's, and returns its URL."""
    debian = sorted(map(str, Path("/usr/lib/postgresql").glob("*/bin/initdb")), reverse=True)
    programs = Path(program(*debian, "initdb")).parent
    # PostgreSQL refuses to run as root, and another user cannot enter pytest's folders.
    user = "nobody" if os.geteuid() == 0 else None
    folder, port, password = Path(tempfile.mkdtemp()), free_port(), secrets.token_hex(8)
    (folder / "password").write_text(password)
    if user:
        shutil.chown(folder, user)

    def call(name, *arguments):
        options = {"user": user, "cwd": folder, "env": os.environ | {"PGPASSWORD": password}}
        subprocess.run([programs / name, *arguments], check=True, capture_output=True, **options)

    def create():
        name = f"test_{secrets.token_hex(4)}"
        call("createdb", "-h", "127.0.0.1", "-p", str(port), "-U", "tester", name)
        return f"postgresql+psycopg://tester:{password}@127.0.0.1:{port}/{name}"

    login = ["-U", "tester", "-A", "scram-sha-256", "--pwfile", "password"]
    call("initdb", "-D", "data", "-E", "UTF8", "--no-locale", "--no-sync", *login)
    settings = f"-h 127.0.0.1 -p {port} -k '' -F"
    call("pg_ctl", "start", "--wait", "-D", "data", "-l", "log", "-o", settings)
    yield create
    call("pg_ctl", "stop", "-D", "data", "-m", "immediate")
    shutil.rmtree(folder)


@pytest.fixture
def postgres_url(new_database):
    """An empty database. Its URL holds a password, which must never be shown or logged."""
    return new_database()
