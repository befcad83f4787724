"""The coordinator's end of a transport: typed messages in and out, with their bytes counted."""

from collections import Counter
from collections.abc import Iterable, Mapping

from fedml_ops.federation.transport import Transport
from fedml_ops.schema.messages import Header, Message, Weights


class Channel:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._held: dict[str, Weights] = {}
        self.bytes_up: Counter[str] = Counter()
        self.bytes_down: Counter[str] = Counter()

    def ask(self, requests: Mapping[str, Message]) -> dict[str, Message]:
        encoded = {name: request.encode() for name, request in requests.items()}
        self.bytes_down.update({name: len(request) for name, request in encoded.items()})
        replies = self._transport.exchange(encoded)
        self.bytes_up.update({name: len(reply) for name, reply in replies.items()})
        return {name: Message.decode(replies[name]) for name in requests}

    def ask_about(
        self, weights: Weights, header: Header, sites: Iterable[str]
    ) -> dict[str, Message]:
        """Sends `header` with those of `weights` that each site does not hold yet."""
        requests = {}
        for name in sites:
            held, self._held[name] = self._held.get(name, {}), weights
            changed = {key: value for key, value in weights.items() if held.get(key) is not value}
            requests[name] = Message(header, dict(changed))
        return self.ask(requests)
