"""The privacy boundary. A site owns its records, its noise and its ledger."""

import hashlib
import json
from collections.abc import Callable

from fedml_ops.errors import FedmlOpsError, RefusedError
from fedml_ops.federation.holding import Holding
from fedml_ops.federation.site_run import SiteRun
from fedml_ops.privacy.ledger import Booking, Ledger
from fedml_ops.privacy.planning import plan_releases
from fedml_ops.privacy.signing import SigningKey
from fedml_ops.schema import messages
from fedml_ops.schema.messages import Message
from fedml_ops.schema.recipe import Recipe
from fedml_ops.schema.release import SitePlan, Spending
from fedml_ops.schema.results import SignedReport, SiteReport
from fedml_ops.training.engines import Engine


class Site:
    """Answers a coordinator's messages, one run at a time.

    It works out σ itself, and every number in a reply that depends on its records comes from a
    release that its ledger charged first.
    """

    def __init__(
        self,
        holding: Holding,
        *,
        ledger: Ledger,
        key: SigningKey,
        engine_for: Callable[[Recipe], Engine],
        allow_non_private: bool = False,
    ) -> None:
        self._holding, self._ledger, self._key = holding, ledger, key
        self._engine_for = engine_for
        self._allow_non_private = allow_non_private
        self._run: SiteRun | None = None
        self._last: tuple[bytes, bytes] | None = None
        self._traffic = 0

    def handle(self, request: bytes) -> bytes:
        """The reply to a request. A repeated request for a release gets the same reply, free.

        Raises:
            RefusedError: The ledger or the plan does not pay for it.
        """
        message = Message.decode(request)
        match message.header:
            case messages.Open():
                return Message(self._open(message.header)).encode()
            case messages.Reschedule(rounds=rounds):
                return Message(self._reschedule(rounds)).encode()
            case messages.Close():
                return Message(messages.Closed(signed=self._close())).encode()
        digest = hashlib.sha256(request).digest()
        if self._last is None or self._last[0] != digest:
            self._last = digest, self._release(message).encode()
        self._traffic += len(request) + len(self._last[1])
        return self._last[1]

    def _release(self, message: Message) -> Message:
        run = self._open_run()
        if isinstance(message.header, messages.Histogram):
            return Message(messages.Released(), run.count_labels())
        run.receive(message.arrays)
        match message.header:
            case messages.Centre(step=step):
                arrays = run.centre(step)
            case messages.Train(round=round):
                arrays = run.train(round)
            case messages.Evaluate(round=round):
                arrays = run.evaluate(round)
            case other:
                raise FedmlOpsError(f"A site does not answer {other.type!r} messages.")
        return Message(messages.Released(), arrays)

    def _open_run(self) -> SiteRun:
        if self._run is None:
            raise RefusedError(f"Site {self._holding.name!r} has no run open.")
        return self._run

    def _reschedule(self, rounds: tuple[int, ...]) -> messages.Opened:
        run = self._open_run()
        run.reservation.reschedule(self._plan(run.request.model_copy(update={"rounds": rounds})))
        return messages.Opened(plan=run.reservation.plan, cost=None)

    def _open(self, request: messages.Open) -> messages.Opened:
        holding, plan = self._holding, self._plan(request)
        booking = Booking(
            holding.claim, plan, request.run_id, request.run_name, holding.part, request.scope
        )
        if request.recipe.guarantee.epsilon is None and not self._allow_non_private:
            self._ledger.preview(booking)  # A budget's refusal comes first: no flag lifts it.
            raise RefusedError(
                "privacy is off, so this run would charge the data ε = ∞ for good. Pass "
                "--allow-non-private to accept that, or set data.public: true for stand-in data."
            )
        if request.dry_run:
            free = Spending(epsilon=0, delta=plan.delta)
            cost = (free, free) if holding.config.public else self._ledger.preview(booking)
            return messages.Opened(plan=plan, cost=cost)
        self._close()
        engine = self._engine_for(request.recipe)
        self._run = SiteRun(request, holding.data, engine, self._ledger.reserve(booking))
        return messages.Opened(plan=plan, cost=None)

    def _plan(self, request: messages.Open) -> SitePlan:
        holding = self._holding
        recipe = request.recipe.for_site(holding.name)
        guarantee = recipe.guarantee
        if holding.config.round_sizes_to > 1 and any(p.sampler != "poisson" for p in recipe.phases):
            raise RefusedError(
                f"Site {holding.name!r} declares a rounded size, so it draws Poisson batches only."
            )
        adjacency = {"adjacency": guarantee.adjacency}
        reused = tuple(release.model_copy(update=adjacency) for release in request.reused)
        releases = plan_releases(
            recipe,
            holding.size,
            set(request.rounds),
            exact_metrics=holding.config.public,
            reused=reused,
        )
        return SitePlan(
            site=holding.name,
            size=holding.size,
            unit=holding.config.unit,
            validation_share=holding.config.validation_share,
            delta=guarantee.delta,
            accountant=guarantee.accountant,
            releases=releases,
            public=holding.config.public,
            reused=reused,
        )

    def _close(self) -> SignedReport | None:
        run, self._run, self._last = self._run, None, None
        traffic, self._traffic = self._traffic, 0
        if run is None:
            return None
        run.reservation.close()
        claim, is_public = self._holding.claim, self._holding.config.public
        free = Spending(epsilon=0, delta=run.reservation.plan.delta)
        report = SiteReport(
            run_id=run.request.run_id,
            plan=run.reservation.plan,
            charged=run.reservation.charged,
            counts=run.counts,
            histogram=run.histogram,
            adapters=run.adapters,
            public_data=is_public,
            repeatable_noise=run.request.recipe.guarantee.repeatable_seed is not None,
            accounts=() if is_public else tuple(self._ledger.account_names(claim)),
            spent=free if is_public else self._ledger.spending(claim),
            roster=run.request.roster,
            traffic=traffic,
        )
        document = json.loads(report.model_dump_json())
        signature = self._key.sign(document)
        return SignedReport(report=document, public_key=self._key.public_key, signature=signature)
