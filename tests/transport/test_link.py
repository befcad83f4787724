"""What `federation/flower/runtime.py` relies on in Flower, and what the link lets through."""

import re
import ssl
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import fedml_ops
from fedml_ops.config.federation import FederationConfig
from fedml_ops.transport.flower import credentials
from fedml_ops.transport.flower.link import CONTROL_PATHS, SITE_PATHS
from tests.forks import forking
from tests.services import wait_for
from tests.support import ROOT, free_port
from tests.transport.parties import Link

pytest.importorskip("flwr")
import httpx

from fedml_ops.transport.flower.node import Node
from fedml_ops.transport.flower.runtime import KEY_HEADER, Fleet, LostMessageError, key_header
from fedml_ops.transport.flower.transport import FlowerTransport

pytestmark = forking


@pytest.fixture(scope="module")
def link(tmp_path_factory):
    link = Link(tmp_path_factory.mktemp("keys"), ["ward", "icu"])
    yield link
    link.kill()


@pytest.fixture
def ward(link):
    folder = link.folder / "sites" / "ward"
    fleet = Fleet(link.address, credentials.authority(folder), credentials.site_key(folder))
    fleet.join()
    yield fleet
    fleet.leave()


def transport(link, **settings):
    return FlowerTransport(FederationConfig(**link.federation(deadline=60) | settings))


def echo(fleet):
    payload, asked = wait_for(fleet.receive)
    fleet.reply(asked, payload[::-1])


def post(link, address, path, **options):
    trusted = ssl.create_default_context(cafile=link.folder / "link" / "ca.crt")
    return httpx.post(f"https://{address}{path}", verify=trusted, **options).status_code


def test_flower_carries_bytes_and_does_not_wait_for_a_site_that_is_away(link, ward):
    large = bytes(range(256)) * 30_000
    with ThreadPoolExecutor() as pool:
        pool.submit(echo, ward)
        coordinator = transport(link)
        replies = coordinator.exchange({"ward": large, "icu": b"?"}, needed=1)
    assert replies == {"ward": large[::-1]}
    assert coordinator.online() == ["ward"]  # It has no heartbeat, so the deadline is yet to come.


def test_an_update_goes_in_pieces_and_a_dropped_connection_costs_one():
    command = [sys.executable, ROOT / "benchmarks/slow_line.py", "--mb", "8", "--mbit", "400"]
    said = subprocess.check_output(command, text=True)
    assert re.search(r"arrived: True, .* [89]\.\d MB carried; cuts: 1", said)


def test_flower_drops_a_late_reply(link, ward):
    with ThreadPoolExecutor() as pool:
        received = pool.submit(wait_for, ward.receive)
        assert transport(link, deadline=3).exchange({"ward": b"early"}) == {}
        time.sleep(0.5)
        with suppress(LostMessageError):
            ward.reply(received.result()[1], b"late")
        pool.submit(echo, ward)
        assert transport(link).exchange({"ward": b"next"}) == {"ward": b"txen"}


def test_flower_sends_again_what_a_restart_of_the_link_lost(link, ward):
    with ThreadPoolExecutor() as pool:
        replies = pool.submit(transport(link).exchange, {"ward": b"abc"})
        wait_for(ward.receive)
        link.kill()
        link.start()
        link.wait_for("Sites dial")
        ward.join()
        echo(ward)
    assert replies.result() == {"ward": b"cba"}


def test_flower_turns_away_an_unknown_node_and_a_key_without_its_signature(link, tmp_path):
    stranger = fedml_ops.make_credentials(tmp_path, ["ward"])[-1]
    with pytest.raises(fedml_ops.InputError, match="not trusted"):
        Node(link.address, stranger, print).serve(pytest.fail, lambda: None)
    (stranger / "ca.crt").write_bytes(credentials.authority(link.folder / "link"))
    with pytest.raises(fedml_ops.RefusedError, match="does not know this site's key"):
        Node(link.address, stranger, print).serve(pytest.fail, lambda: None)

    known = key_header(credentials.known_sites(link.folder / "link")["icu"])
    headers = {KEY_HEADER: known, "content-type": "application/protobuf"}
    assert post(link, link.address, "/v1/fleet/activate-node", headers=headers) == 401
    too_much = {"headers": headers, "content": bytes(2**20 + 1)}
    assert post(link, link.address, "/v1/fleet/push-messages", **too_much) == 413


def test_flower_offers_sites_no_control_api_and_no_app(link):
    from flwr.supercore.protobuf.translation import PROTOBUF_REQUEST_TYPES

    every = {path for _, path in PROTOBUF_REQUEST_TYPES}
    assert every > SITE_PATHS | CONTROL_PATHS | {"/v1/fleet/get-fab"}
    headers = {
        KEY_HEADER: key_header(credentials.known_sites(link.folder / "link")["icu"]),
        "authorization": f"Bearer {credentials.token(link.folder / 'link')}",
    }
    for path in [*every - SITE_PATHS, "/docs"]:
        assert post(link, link.address, path, headers=headers) == 404
    assert post(link, link.control, "/v1/control/register-node", headers=headers) == 404
    assert {post(link, link.control, path) for path in CONTROL_PATHS} == {403}
    with pytest.raises(httpx.TransportError):
        httpx.get(f"http://{link.address}/health")


def test_flower_coordinator_is_told_what_is_wrong_with_its_keys(link, tmp_path):
    other = fedml_ops.make_credentials(tmp_path, ["ward"])[1]
    with pytest.raises(fedml_ops.InputError, match="not trusted"):
        transport(link, keys=other)
    (other / "ca.crt").write_bytes(credentials.authority(link.folder / "link"))
    with pytest.raises(fedml_ops.InputError, match="does not accept"):
        transport(link, keys=other)
    with pytest.raises(fedml_ops.InputError, match="--control"):
        transport(link, address=link.address)
    with pytest.raises(fedml_ops.FedmlOpsError, match="Start `fedml-ops link`"):
        transport(link, address=f"127.0.0.1:{free_port()}")


def test_flower_keys_are_private_and_never_overwritten(link):
    secret = [p for p in link.folder.rglob("*") if p.suffix == ".key" or p.name == "token"]
    assert len(secret) == 5
    assert {path.stat().st_mode & 0o777 for path in secret} == {0o600}
    with pytest.raises(fedml_ops.InputError, match="never overwritten"):
        fedml_ops.make_credentials(link.folder, ["clinic"])
    with pytest.raises(fedml_ops.InputError, match="use letters"):
        fedml_ops.make_credentials(link.folder, ["../ward"])


def test_flower_is_imported_by_one_file_and_only_when_needed():
    importers = [p.name for p in (ROOT / "fedml_ops").rglob("*.py") if "from flwr" in p.read_text()]
    assert importers == ["runtime.py"]
    script = "import sys, fedml_ops as f; f.run, f.serve_site; sys.exit('flwr' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
