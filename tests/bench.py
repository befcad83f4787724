"""A store with runs in it, to register and to tamper with."""

import json
import os
import shutil
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote, urlparse

import pytest

import fedml_ops
from fedml_ops.config.settings import Settings
from fedml_ops.site.keys import site_key
from fedml_ops.tracking.store import Store
from tests.support import small_pipeline


class Bench:
    """Runs the small pipeline, and lets a test change what the runs left in the store."""

    def __init__(self, pipeline, client):
        self.pipeline, self.client = pipeline, client

    def run(self, overrides=None, **options):
        return fedml_ops.run(self.pipeline, overrides=overrides, **options).run_id

    def register(self, run_id=None, *, limits=None, name="triage", **options):
        policy = {"epsilon": 8, "delta": 1e-5} | (limits or {})
        source = {"run_id": run_id} if run_id else {"experiment": "notes"}
        return fedml_ops.register(name, policy=policy, **source, **options)

    def refusal(self, run_id=None, **options):
        """Why the gate refuses, having checked that it changed nothing."""
        before = self.registry()
        with pytest.raises(fedml_ops.RefusedError) as refused:
            self.register(run_id, **options)
        assert self.registry() == before
        return str(refused.value)

    def registry(self):
        models = {model.name: model.aliases for model in self.client.search_registered_models()}
        return models, len(self.client.search_model_versions())

    def artifacts(self, run_id):
        return local(self.client.get_run(run_id).info.artifact_uri)

    def model(self, version, name="triage"):
        return local(self.client.get_model_version(name, str(version)).source)

    def record(self, run_id):
        return self.artifacts(run_id) / "privacy.json"

    @staticmethod
    def edit(path, change):
        document = json.loads(path.read_text())
        change(document)
        path.write_text(json.dumps(document))

    @staticmethod
    def sign_again(sites):
        """As anyone could who can write to the store: with keys of their own."""
        key = site_key(Settings.load(), "someone else")
        for signed in sites.values():
            signed.update(public_key=key.public_key, signature=key.sign(signed["report"]))


def local(uri):
    return Path(unquote(urlparse(uri).path))


@pytest.fixture
def bench(pipeline, client):
    return Bench(pipeline, client)


def use_homes(patch, folder):
    for name in list(os.environ):
        if name.startswith(("FEDML_OPS_", "MLFLOW_TRACKING")) and "TEST" not in name:
            patch.delenv(name)
    patch.setenv("FEDML_OPS_HOME", str(folder / "mlruns"))
    patch.setenv("FEDML_OPS_SITE_HOME", str(folder / "site-home"))


@contextmanager
def working_in(folder):
    """For a fixture that fills a store and a ledger once, of which each test gets a copy."""
    with pytest.MonkeyPatch.context() as patch:
        use_homes(patch, folder)
        yield


def copy_homes(source, folder):
    """Gives the test in `folder` the store and the ledger that were filled in `source`."""
    for home in ("mlruns", "site-home"):
        shutil.copytree(source / home, folder / home, dirs_exist_ok=True)
    Store(Settings.load())  # It turns the stored paths to the copy.


@pytest.fixture(scope="session")
def prepared_homes(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("prepared")
    before = tmp_path_factory.mktemp("unregistered")
    with working_in(folder):
        result = fedml_ops.run(small_pipeline(folder, tiny_model))
        shutil.copytree(folder, before, dirs_exist_ok=True)
        Bench(None, None).register()
    return SimpleNamespace(result=result, trained=before, registered=folder)


@pytest.fixture
def trained(prepared_homes, client, tmp_path):
    """The result of a run of the small pipeline, which the test's store and ledger already hold."""
    copy_homes(prepared_homes.trained, tmp_path)
    return prepared_homes.result


@pytest.fixture
def registered(prepared_homes, client, tmp_path):
    """As `trained`, and the run is version 1 of `triage`, its champion."""
    copy_homes(prepared_homes.registered, tmp_path)
    return prepared_homes.result


@pytest.fixture
def restore(tmp_path):
    """Puts a folder back as it was at the first call, so that one run serves many edits."""

    def put_back(folder):
        kept = tmp_path / "kept" / folder.name
        if kept.exists():
            shutil.rmtree(folder)
            shutil.copytree(kept, folder)
        else:
            shutil.copytree(folder, kept)

    return put_back
