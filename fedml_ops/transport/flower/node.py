"""A site's connection: it dials out, and hands each request's bytes to its own installed code."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from fedml_ops.common.errors import FedmlOpsError, InputError, RefusedError
from fedml_ops.transport.flower import credentials
from fedml_ops.transport.flower.runtime import HEARTBEAT_SECONDS, Fleet, LinkError, LostMessageError

_RETRY_SECONDS = 2


class Node:
    def __init__(self, address: str, folder: Path, say: Callable[[str], None]) -> None:
        self._address, self._folder, self._say = address, folder, say
        self._fleet = Fleet(address, credentials.authority(folder), credentials.site_key(folder))

    def serve(self, handle: Callable[[bytes], bytes], between: Callable[[], None]) -> None:
        """Answers until interrupted, through any outage. Calls `between` a few times a minute.

        Raises:
            InputError: The link's certificate is not trusted.
            RefusedError: The link does not know this site's key.
        """
        self._join(between)
        stopped = threading.Event()
        heart = threading.Thread(target=self._beat, args=[stopped], daemon=True)
        heart.start()
        try:
            while True:
                between()
                try:
                    if received := self._fleet.receive():
                        self._fleet.reply(received[1], handle(received[0]))
                except LostMessageError:
                    self._say("A message was dropped: it came too late, or was malformed.")
                except LinkError as error:
                    self._recover(error, between)
        finally:
            stopped.set()
            heart.join(timeout=2)
            with suppress(LinkError):
                self._fleet.leave()

    def knock(self) -> None:
        """Raises `FedmlOpsError` unless the link knows the key. A running site is not disturbed."""
        try:
            self._fleet.beat()
        except LinkError as error:
            if error.status != 401:  # Which a known key gets for a node that has not joined.
                self._problem(error)
                raise FedmlOpsError(
                    f"{self._address} does not answer: {error}. Check it, and the firewall."
                ) from None

    def _recover(self, error: LinkError, between: Callable[[], None]) -> None:
        """Joining anew tells the coordinator to send its last request again."""
        self._say(f"The connection was interrupted: {error}.")
        with suppress(LinkError):
            self._fleet.leave()
        time.sleep(_RETRY_SECONDS)
        self._join(between)

    def _join(self, between: Callable[[], None]) -> None:
        said = None
        while True:
            try:
                self._fleet.join()
            except LinkError as error:
                if (problem := self._problem(error)) != said:
                    self._say(said := problem)
                between()
                time.sleep(_RETRY_SECONDS)
                with suppress(LinkError):
                    self._fleet.leave()  # Last, since each heartbeat marks the site as connected.
            else:
                return self._say(f"Connected to {self._address}.")

    def _problem(self, error: LinkError) -> str:
        """What to wait for. It raises for what waiting cannot mend."""
        if error.status == 403:
            raise RefusedError(
                f"{self._address} does not know this site's key. Have its public half put in the "
                f"link's {credentials.KNOWN_SITES}/ folder, and the link restarted."
            )
        if error.status == 404:
            raise InputError(
                f"{self._address} is not a link's port for sites. Correct `coordinator`."
            )
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            raise InputError(untrusted(self._address, self._folder, error))
        if error.status == 401:
            return (
                "The link rejects this site's signature. Check that this machine's clock is right."
            )
        if error.status and error.status < 500:
            return "The link takes this site for connected already. Waiting for that to lapse."
        return f"Waiting for {self._address}: {error}."

    def _beat(self, stopped: threading.Event) -> None:
        while not stopped.wait(0.6 * HEARTBEAT_SECONDS):
            with suppress(LinkError, LostMessageError):
                self._fleet.beat()


def untrusted(address: str, folder: Path, error: Exception) -> str:
    return (
        f"The certificate of {address} is not trusted: {error}. It must be signed by "
        f"{folder / credentials.AUTHORITY}, and made for the host name that is dialled."
    )
