"""An HTTP proxy in front of a real server, at which a test can watch requests or hold them up."""

import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import urllib3


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


@contextmanager
def relay(server, before_inference):
    """Gives its HOST:PORT. `before_inference` gets the handler, once that has read its request."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if self.path.endswith("/infer"):
                before_inference(self)
            url = f"http://{server.http_url}{self.path}"
            reply = urllib3.request(self.command, url, body=body or None, headers=dict(self.headers))
            with suppress(ConnectionError):
                self.send_response(reply.status)
                for header in reply.headers.items():
                    self.send_header(*header)
                self.send_header("Connection", "close")
                self.end_headers()
                self.wfile.write(reply.data)

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with _Server(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, args=(0.02,)).start()
        try:
            yield f"127.0.0.1:{listener.server_port}"
        finally:
            listener.shutdown()
