"""Real servers for tests, each on a free loopback port and in a folder of its own."""

import os
import secrets
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.forks import forks, run_command
from tests.support import free_port, program


def wait_for(condition, seconds=240):
    end = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < end, "waited in vain"
        time.sleep(0.1)
    return result


class Process:
    """A command in a process group of its own, which can be killed and started again."""

    def __init__(self, arguments, log, environment=None, **options):
        self._arguments, self._log = arguments, log
        self._options = options | {"env": os.environ | (environment or {})}
        self.start()

    @property
    def output(self):
        return self._log.read_text()

    @property
    def status(self):
        return self.popen.poll()

    def start(self):
        with self._log.open("w") as log:
            self.popen = subprocess.Popen(
                self._arguments, stdout=log, stderr=log, start_new_session=True, **self._options
            )

    def wait_until(self, condition):
        wait_for(lambda: condition() or self.status is not None)
        assert condition(), self.output

    def wait_for(self, text):
        self.wait_until(lambda: text in self.output)

    def kill(self):
        with suppress(ProcessLookupError):
            if self.popen.returncode is None:
                os.killpg(self.popen.pid, signal.SIGKILL)
        self.popen.wait()


class Command(Process):
    """`fedml-ops` with these arguments, in a fork. `prepare` is called in it first."""

    def __init__(self, arguments, log, environment=None, *, cwd=None, prepare=None):
        self._prepare = prepare
        super().__init__(arguments, log, environment, cwd=cwd or Path.cwd())

    @property
    def status(self):
        return self.fork.exitcode

    def start(self):
        self._log.write_text("")
        env, cwd = self._options["env"], self._options["cwd"]
        order = self._arguments, self._log, env, cwd, self._prepare
        self.fork = forks().Process(target=run_command, args=order, daemon=True)
        self.fork.start()

    def kill(self):
        self.fork.kill()
        self.fork.join()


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


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    """A bucket on SeaweedFS, with the environment in which boto3 and MLflow find it."""
    boto3 = pytest.importorskip("boto3")
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError, ClientError

    weed, folder = program("weed"), tmp_path_factory.mktemp("s3")
    parts = ("master", "volume", "filer", "s3")
    ports = {f"{part}.port{kind}": free_port() for part in parts for kind in ("", ".grpc")}
    key, secret = "tester", secrets.token_hex(16)
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    environment = {
        "AWS_ACCESS_KEY_ID": key,
        "AWS_SECRET_ACCESS_KEY": secret,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "MLFLOW_S3_ENDPOINT_URL": endpoint,
    }
    options = ["-dir=.", "-ip=127.0.0.1", "-master.telemetry=false", "-master.volumeSizeLimitMB=64"]
    options += ["-volume.max=32", "-s3", "-s3.port.iceberg=0"]
    options += [f"-{name}={port}" for name, port in ports.items()]
    server = Process([weed, "server", *options], folder / "log", environment, cwd=folder)
    once = Config(retries={"total_max_attempts": 1})
    client = boto3.Session(key, secret).client("s3", endpoint_url=endpoint, config=once)

    def has_bucket():
        with suppress(BotoCoreError, ClientError):
            client.create_bucket(Bucket="team")
        with suppress(BotoCoreError, ClientError):
            return client.put_object(Bucket="team", Key="ready", Body=b"yes")

    try:
        server.wait_until(has_bucket)
        yield SimpleNamespace(client=client, bucket="team", environment=environment)
    finally:
        server.kill()
