"""The one file that imports Flower, most of it from modules that are not public.

Flower's public entry points run whatever app the coordinator submits, in a new process for each
message. Here its SuperLink, protocol and node authentication carry bytes and nothing else: no app
is ever fetched or run. The release is pinned, and `tests/transport/test_link.py` tests that.
"""

import io
import logging
import time
import zipfile
from base64 import b64encode
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, cast

import httpx
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.app import ConfigRecord, Message, Metadata, RecordDict
from flwr.app.message import make_message, remove_content_from_message
from flwr.common import constant
from flwr.common.serde import message_to_proto
from flwr.proto import control_pb2, fab_pb2, fleet_pb2, heartbeat_pb2, message_pb2, runtime_pb2
from flwr.proto.node_pb2 import Node
from flwr.supercore.constant import FLEET_HTTP_PUBLIC_KEY_HEADER, TaskType
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.inflatable import inflatable_object as objects
from flwr.supercore.inflatable import inflatable_protobuf_utils as calls
from flwr.supercore.inflatable import inflatable_utils as transfer
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from fedml_ops.protocol.messages import MOST_BYTES

KEY_HEADER = FLEET_HTTP_PUBLIC_KEY_HEADER
HEARTBEAT_SECONDS = constant.HEARTBEAT_MIN_INTERVAL
"""A node is taken for offline after twice this long without a heartbeat."""

_LINK = Node(node_id=constant.SUPERLINK_NODE_ID)
_STALL_SECONDS, _TRIES, _RETRY_SECONDS, _BEAT_SECONDS = 60, 4, 1, 15
PIECE_BYTES = 2**20
"""Flower gives each write 30 seconds, so a message goes in pieces. These need 0.3 Mbit/s."""
_EMPTY_APP = """
project = {name = "fedml-ops", version = "1.0.0"}
tool.flwr.app = {publisher = "fedml", components = {serverapp = "no:app", clientapp = "no:app"}}
"""

logging.getLogger("flwr").setLevel(logging.CRITICAL)


class LinkError(Exception):
    """`status` is that of HTTP, or None if the link was not reached."""

    def __init__(self, cause: str, status: int | None = None) -> None:
        super().__init__(cause)
        self.status = status


class LostMessageError(Exception):
    """A message has expired, or is not one of ours. The connection is still good."""


def superlink(keys: Mapping[str, ec.EllipticCurvePublicKey]) -> Any:
    """A SuperLink as an ASGI app, which knows just these nodes and starts no executor."""
    from flwr.superlink.main import create_app

    app = create_app()
    app.state.enable_supernode_auth = True
    state, owner = app.state.linkstate_factory.state(), constant.NOOP_FLWR_AID
    for name, key in keys.items():
        state.create_node(owner, constant.NOOP_ACCOUNT_NAME, public_key_to_bytes(key), 0, name=name)
    return app


def key_header(key: ec.EllipticCurvePublicKey) -> bytes:
    return b64encode(public_key_to_bytes(key))


class Fleet:
    """A site's end. Each method raises `LinkError`."""

    def __init__(self, address: str, authority: bytes, key: ec.EllipticCurvePrivateKey) -> None:
        signer = NodeAuthHttpInterceptor(key, key.public_key())
        self._client = _client(FleetHttpClient, address, authority, signer)
        self._public_key, self._node = public_key_to_bytes(key.public_key()), Node()

    def join(self) -> None:
        request = fleet_pb2.ActivateNodeRequest(
            public_key=self._public_key, heartbeat_interval=HEARTBEAT_SECONDS
        )
        with _translated():
            self._node = Node(node_id=self._client.ActivateNode(request).node_id)

    def beat(self) -> None:
        request = heartbeat_pb2.SendNodeHeartbeatRequest(
            node=self._node, heartbeat_interval=HEARTBEAT_SECONDS
        )
        with _translated():
            self._client.SendNodeHeartbeat(request)

    def leave(self) -> None:
        with _translated():
            self._client.DeactivateNode(fleet_pb2.DeactivateNodeRequest(node_id=self._node.node_id))

    def receive(self) -> tuple[bytes, Metadata] | None:
        with _translated():
            found = self._client.PullMessages(fleet_pb2.PullMessagesRequest(node=self._node))
            if not found.messages_list:
                return None
            head = found.messages_list[0].metadata
            payload, metadata = _pull(self._client, self._node, head, found.message_object_trees[0])
        return payload, metadata

    def reply(self, asked: Metadata, payload: bytes) -> None:
        """The reply expires with the request, so the clocks need not agree."""
        ends = self._node.node_id, _LINK.node_id
        message = _message(payload, asked.run_id, *ends, asked.created_at, asked.ttl, asked)
        request = fleet_pb2.PushMessagesRequest(node=self._node, **_heads(message))
        with _translated():
            _push(self._client, self._node, message, self._client.PushMessages(request))


@dataclass(frozen=True)
class Presence:
    """A node that is online. One that has restarted differs from what it was."""

    node_id: int
    since: str


class CoordinatorEnd:
    """The coordinator's end, in a Flower run that lasts while `beat` is called once a minute.

    It takes its own run's task, as an executor would. Each method raises `LinkError`.
    """

    def __init__(self, address: str, authority: bytes, token: str, app: bytes = b"") -> None:
        self._headers = {"authorization": f"Bearer {token}"}
        self._client = _client(RuntimeHttpClient, address, authority, self)
        self._beaten_at = time.monotonic()
        start = control_pb2.StartRunRequest(fab=fab_pb2.Fab(content=app or bundle(_EMPTY_APP)))
        wanted = runtime_pb2.AcquireTaskRequest(supported_task_types=[TaskType.SERVER_APP])
        with _translated(), _client(ControlHttpClient, address, authority, self) as control:
            control.StartRun(start)
            self._headers["flwr-task-token"] = self._client.AcquireTask(wanted).token
            self._run_id = self._client.PullTaskInput(runtime_pb2.PullTaskInputRequest()).run.run_id

    def intercept(self, context: Any, call_next: Any) -> Any:
        context.request.headers.update(self._headers)
        return call_next(context)

    def beat(self) -> None:
        with _translated():
            self._beat_if_due()

    def _beat_if_due(self) -> None:
        if time.monotonic() - self._beaten_at > _BEAT_SECONDS:
            self._client.SendTaskHeartbeat(runtime_pb2.SendTaskHeartbeatRequest())
            self._beaten_at = time.monotonic()

    def online(self) -> dict[str, Presence]:
        with _translated():
            nodes = self._client.GetNodes(runtime_pb2.GetNodesRequest()).nodes
        return {node.name: Presence(node.node_id, node.last_activated_at) for node in nodes}

    def send(self, to: Presence, payload: bytes, seconds: float) -> str:
        """The id of the message, which expires after `seconds`."""
        message = _message(payload, self._run_id, _LINK.node_id, to.node_id, time.time(), seconds)
        request = runtime_pb2.PushAppMessagesRequest(**_heads(message))
        with _translated():
            _push(
                self._client, _LINK, message, self._client.PushMessages(request), self._beat_if_due
            )
        return message.metadata.message_id

    def collect(self, ids: list[str]) -> Iterator[tuple[str, bytes | None]]:
        """The replies that have come, by the request's id. None for one that never will."""
        with _translated():
            found = self._client.PullMessages(runtime_pb2.PullAppMessagesRequest(message_ids=ids))
        for message, tree in zip(found.messages_list, found.message_object_trees, strict=True):
            try:
                with _translated():
                    payload, _ = _pull(
                        self._client, _LINK, message.metadata, tree, self._beat_if_due
                    )
            except LostMessageError:
                payload = None
            yield message.metadata.reply_to_message_id, payload


def bundle(project: str, **modules: str) -> bytes:
    """A Flower app. A run cannot be started without one."""
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr(zipfile.ZipInfo("pyproject.toml"), project)
        for name, source in modules.items():
            archive.writestr(f"{name}.py", source)
    return content.getvalue()


def _client(kind: Any, address: str, authority: bytes, interceptor: Any) -> Any:
    client = kind.from_server_address(address, False, authority, [interceptor])
    client._client.follow_redirects = False  # A link must not send a site to other addresses.
    return client


def _message(
    payload: bytes,
    run_id: int,
    source: int,
    target: int,
    created_at: float,
    ttl: float,
    asked: Metadata | None = None,
) -> Message:
    reply_to = asked.message_id if asked else ""
    metadata = Metadata(run_id, "", source, target, reply_to, "", created_at, ttl, "query")
    starts = enumerate(range(0, len(payload) or 1, PIECE_BYTES))
    pieces = {str(n): ConfigRecord({"bytes": payload[at : at + PIECE_BYTES]}) for n, at in starts}
    message = make_message(metadata, RecordDict({**pieces}))
    metadata.__dict__["_message_id"] = message.object_id
    return message


def _heads(message: Message) -> dict[str, Any]:
    head = message_to_proto(remove_content_from_message(message))
    return {"messages_list": [head], "message_object_trees": [objects.get_object_tree(message)]}


def _patiently(call: Callable[..., Any], meanwhile: Callable[[], None]) -> Callable[..., Any]:
    """A connection that drops costs one piece, and not the message."""

    def retried(*arguments: object) -> Any:
        for _ in range(_TRIES - 1):
            with suppress(httpx.TransportError):
                meanwhile()
                return call(*arguments)
            time.sleep(_RETRY_SECONDS)
        return call(*arguments)

    return retried


def _push(
    client: Any,
    node: Node,
    message: Message,
    wanted: Any,
    meanwhile: Callable[[], None] = lambda: None,
) -> None:
    run_id = message.metadata.run_id
    push = calls.make_push_object_fn_protobuf(client.PushObject, node, run_id, wanted.session_id)
    transfer.push_objects(
        objects.get_all_nested_objects(message),
        _patiently(push, meanwhile),
        object_ids_to_push=set(wanted.objects_to_push),
        max_concurrent_pushes=1,
    )


def _pull(
    client: Any,
    node: Node,
    head: Any,
    tree: message_pb2.ObjectTree,
    meanwhile: Callable[[], None] = lambda: None,
) -> tuple[bytes, Metadata]:
    """It takes as long as pieces keep coming."""
    ids = [part.object_id for part in objects.iterate_object_tree(tree)]
    if len(ids) > MOST_BYTES // PIECE_BYTES + 3:
        raise LostMessageError
    pull = _patiently(
        calls.make_pull_object_fn_protobuf(client.PullObject, node, head.run_id), meanwhile
    )
    waiting = {"max_time": min(_STALL_SECONDS, head.ttl), "initial_backoff": 0.1, "backoff_cap": 2}
    contents = {id: transfer.pull_objects([id], pull, **waiting)[id] for id in dict.fromkeys(ids)}
    confirm = calls.make_confirm_message_received_fn_protobuf
    confirm(client.ConfirmMessageReceived, node, head.run_id)(tree.object_id)
    message = cast(Message, transfer.inflate_object_from_contents(tree.object_id, contents))
    pieces = message.content.config_records
    payload = b"".join(cast(bytes, pieces[str(n)]["bytes"]) for n in range(len(pieces)))
    message.metadata.__dict__["_message_id"] = head.message_id
    return payload, message.metadata


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except httpx.HTTPStatusError as error:
        status = error.response.status_code
        raise LinkError(f"HTTP status {status}", status) from error
    except httpx.HTTPError as error:
        raise LinkError(str(error) or type(error).__name__) from error
    except Exception as error:  # Flower has no base class for a transfer or an object that is bad.
        raise LostMessageError from error
