"""The coordinator's end of a transport: typed messages in and out, with their bytes counted."""

from collections import Counter
from collections.abc import Iterable, Mapping

from fedml_ops.common.errors import FedmlOpsError, InputError, RefusedError
from fedml_ops.protocol import messages
from fedml_ops.protocol.messages import MOST_RECEIPTS, Booked, Header, Message, Transport, Weights
from fedml_ops.protocol.receipts import KeptReceipt, Receipts
from fedml_ops.protocol.release import SitePlan, counted_together

_ERRORS = {error.exit_status: error for error in (FedmlOpsError, InputError, RefusedError)}


class ReceiptKeeper:
    """For one run. Without `receipts` it keeps and shows nothing."""

    def __init__(self, receipts: Receipts | None, scope: str = "") -> None:
        self._receipts, self._scope = receipts, scope
        self.booked: dict[str, Booked] = {}
        self._plans: dict[str, SitePlan] = {}
        self._last: dict[str, KeptReceipt] = {}

    def attach(self, requests: Mapping[str, Message]) -> dict[str, Message]:
        """The requests, each with its site's last receipt: of this run, or else of earlier ones."""
        earlier = self._receipts.read() if self._receipts and requests.keys() - self._last else ()

        def shown(site: str, request: Message) -> Message:
            kept = [self._last[site]] if site in self._last else earlier
            receipts = tuple(r.brief for r in kept if r.site == site)[-MOST_RECEIPTS:]
            return Message(request.header.model_copy(update={"receipts": receipts}), request.arrays)

        return {site: shown(site, request) for site, request in requests.items()}

    def note(self, site: str, request: Header, reply: Header) -> None:
        match request, reply:
            case _, messages.Opened(booked=booked, plan=plan) if booked:
                self.booked[site] = booked
                self._plans[site] = plan
            case messages.AboutARun(run_id=run_id), messages.Released(charged=int(position)):
                self._advance(site, run_id, position=position)
            case messages.AboutARun(run_id=run_id), messages.Closed(signed=signed) if signed:
                if charged := signed.read().charged:
                    self._advance(site, run_id, position=max(charged), is_reported=True)

    def save(self) -> None:
        """Call it before the first charge too, which shows that it can."""
        if self._receipts and self.booked:
            self._receipts.keep(self._last.values())

    def _advance(self, site: str, run_id: str, *, position: int, is_reported: bool = False) -> None:
        if last := self._last.get(site):
            news = {"position": max(position, last.position), "is_reported": is_reported}
            self._last[site] = last.model_copy(update=news)
        elif self._receipts and site in self.booked:
            plan = self._plans[site]
            self._last[site] = KeptReceipt(
                **dict(self.booked[site]),
                run_id=run_id,
                site=site,
                position=position,
                plan=plan.model_copy(update={"releases": counted_together(plan.releases)}),
                scope=self._scope,
                is_reported=is_reported,
            )


class Channel:
    """A site that stays silent or fails is left out of the replies, as long as enough remain."""

    def __init__(self, transport: Transport, receipts: ReceiptKeeper) -> None:
        self._transport, self._receipts = transport, receipts
        self._held: dict[str, Weights] = {}
        self.bytes_up: Counter[str] = Counter()
        self.bytes_down: Counter[str] = Counter()

    def ask(self, requests: Mapping[str, Message], needed: int | None = None) -> dict[str, Message]:
        """Raises `FedmlOpsError` unless `needed` of the sites answer; by default, all."""
        return _enough(requests, self._exchange(requests, needed), needed)

    def ask_about(
        self, weights: Weights, header: Header, sites: Iterable[str], needed: int | None = None
    ) -> dict[str, Message]:
        """Sends `header` with those of `weights` that each site does not hold yet."""
        requests = {}
        for name in sites:
            held = self._held.pop(name, {})
            changed = {key: value for key, value in weights.items() if held.get(key) is not value}
            requests[name] = Message(header, dict(changed))
        replies = self._exchange(requests, needed)
        restarted = [n for n, r in replies.items() if isinstance(r.header, messages.SendAll)]
        replies = {name: reply for name, reply in replies.items() if name not in restarted}
        replies |= self._exchange(dict.fromkeys(restarted, Message(header, dict(weights))), 0)
        answers = _enough(requests, replies, needed)
        holders = (n for n, r in answers.items() if isinstance(r.header, messages.Released))
        self._held |= dict.fromkeys(holders, weights)
        return answers

    def _exchange(self, requests: Mapping[str, Message], needed: int | None) -> dict[str, Message]:
        if not requests:
            return {}
        encoded = {name: one.encode() for name, one in self._receipts.attach(requests).items()}
        self.bytes_down.update({name: len(request) for name, request in encoded.items()})
        replies = self._transport.exchange(encoded, needed)
        self.bytes_up.update({name: len(reply) for name, reply in replies.items()})
        decoded = {name: _decoded(reply) for name, reply in replies.items() if name in requests}
        for name, reply in decoded.items():
            self._receipts.note(name, requests[name].header, reply.header)
        return decoded


def _decoded(reply: bytes) -> Message:
    try:
        return Message.decode(reply)
    except FedmlOpsError as error:
        return Message(messages.Failed(reason=f"Its reply cannot be used. {error}"))


def _enough(
    asked: Mapping[str, Message], replies: Mapping[str, Message], needed: int | None
) -> dict[str, Message]:
    failures = {n: r.header for n, r in replies.items() if isinstance(r.header, messages.Failed)}
    answers = {name: replies[name] for name in asked if name in replies and name not in failures}
    if len(answers) >= min(len(asked), len(asked) if needed is None else needed):
        return answers
    for name, failure in failures.items():
        reason = "".join(filter(str.isprintable, failure.reason))
        named = reason if reason.startswith(f"Site {name!r}") else f"Site {name!r}: {reason}"
        raise _ERRORS[failure.exit_status](named, resumable=failure.resumable)
    silent = ", ".join(repr(name) for name in asked if name not in answers)
    raise FedmlOpsError(
        f"No answer from {silent} within federation.deadline. Check that `fedml-ops site` is "
        "running there, or raise the deadline."
    )
