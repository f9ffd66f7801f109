"""Posts each event as JSON. A camera's events go one after another, and several cameras' go at once."""

from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from multiprocessing.pool import ThreadPool
from urllib.parse import unquote, urlsplit

import urllib3

from boxwright_tools.cameras.delivery import Courier, DeliveryError
from boxwright_tools.cameras.event_search import StoredEvent

_CAMERAS_AT_ONCE = 8
_TIMEOUT = urllib3.Timeout(connect=5, read=30)
_MOST_REPLY_BYTES = 65_536
_FAILURES = {
    urllib3.exceptions.SSLError: "TLS failed: check its scheme, or give its certificate as `ca`",
    urllib3.exceptions.NewConnectionError: "cannot connect",
    urllib3.exceptions.TimeoutError: "it did not answer in time",
    urllib3.exceptions.HTTPError: "the connection broke",
}


class WebhookCourier(Courier):
    # By camera: the last event taken of those under way, so that another try repeats none that arrived.
    _taken: dict[str, int]

    def run(self) -> None:
        self._taken = {}
        super().run()

    def _deliver(self) -> None:
        tls = self.receiver.tls_context()
        with (
            urllib3.PoolManager(
                maxsize=_CAMERAS_AT_ONCE, ssl_context=tls, timeout=_TIMEOUT, retries=False
            ) as http,
            ThreadPool(_CAMERAS_AT_ONCE) as posters,  # whose threads, if they hang, do not hold up an exit
        ):
            while not self._stopped.is_set():
                by_camera = defaultdict(list)
                for event in self._read(timeout_s=1):
                    by_camera[event.camera].append(event)
                if by_camera:
                    posters.map(partial(self._post_all, http), by_camera.values(), chunksize=1)
                    self._note_success()
                self._note_delivered(self._read_through)
                self._taken = {name: last for name, last in self._taken.items() if last > self._read_through}

    def _post_all(self, http: urllib3.PoolManager, events: Iterable[StoredEvent]) -> None:
        for event in events:
            if event.number > self._taken.get(event.camera, 0) and not self._stopped.is_set():
                self._post(http, event)
                self._taken[event.camera] = event.number

    def _post(self, http: urllib3.PoolManager, event: StoredEvent) -> None:
        url = urlsplit(self.receiver.url)
        login, _, host = url.netloc.rpartition("@")
        headers = urllib3.make_headers(
            user_agent="boxwright", basic_auth=unquote(login, "latin-1") or None
        ) | {"Content-Type": "application/json"}
        try:
            reply = http.request(
                "POST",
                url._replace(netloc=host).geturl(),
                body=event.json.encode(),
                headers=headers,
                redirect=False,  # which would drop the body, or take the event to another host
                preload_content=False,
            )
            reply.read(_MOST_REPLY_BYTES, decode_content=False)
            reply.close()
            reply.release_conn()
        except urllib3.exceptions.HTTPError as error:
            raise DeliveryError(
                next(text for kind, text in _FAILURES.items() if isinstance(error, kind))
            ) from None
        if not 200 <= reply.status < 300:
            raise DeliveryError(f"it answered {reply.status}")
