import numpy as np
import pytest

from fedml_ops.common.errors import FedmlOpsError
from fedml_ops.coordinator.aggregation import ServerOptimizer, weighted_mean
from fedml_ops.protocol.compression import Compressor, decompress
from fedml_ops.protocol.messages import Message, Released
from fedml_ops.protocol.recipe import Compression

UPDATE = np.random.default_rng(0).normal(0, 1e-7, 10_000).astype(np.float32)


def test_updates_are_weighted_by_units():
    updates = {"icu": np.float32([4, 0]), "ward": np.float32([0, 8])}
    assert weighted_mean(updates, {"ward": 30, "icu": 10, "absent": 99}).tolist() == [1, 6]


def test_the_server_applies_momentum_to_trained_weights_only():
    weights = {"frozen": np.float32([5]), "trained": np.float32([[0]])}
    server = ServerOptimizer(weights, ["trained"], momentum=0.5)
    after = server.step(server.step(weights, np.float32([1])), np.float32([1]))
    assert after["trained"].tolist() == [[2.5]]
    assert after["frozen"] is weights["frozen"]


@pytest.mark.parametrize(
    ("settings", "share", "error"),
    [({}, 1, 0), ({"bits": 16}, 0.5, 1e-3), ({"bits": 16, "top_k": 0.25}, 0.156, 0.55)],
)
def test_compression_trades_bytes_for_error(settings, share, error):
    wire = Message(Released(), Compressor(Compression(**settings)).compress(UPDATE)).encode()
    received = decompress(Message.decode(wire).arrays, UPDATE.size)
    assert len(wire) / UPDATE.nbytes == pytest.approx(share, abs=0.01)
    assert np.linalg.norm(received - UPDATE) <= error * np.linalg.norm(UPDATE)


def test_what_top_k_leaves_out_is_sent_later():
    compressor = Compressor(Compression(top_k=0.5))
    sent = [decompress(compressor.compress(u), UPDATE.size) for u in (UPDATE, 0 * UPDATE)]
    assert np.array_equal(sum(sent), UPDATE)


def test_malformed_messages_are_refused():
    with pytest.raises(FedmlOpsError, match="malformed"):
        Message.decode(b"not a message")
    with pytest.raises(FedmlOpsError, match="not finite"):
        Message.decode(Message(Released(), {"update": np.float32([np.nan])}).encode())
    with pytest.raises(FedmlOpsError, match="entries"):
        decompress({"update": UPDATE}, 5)
