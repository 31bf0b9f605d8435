"""A web server on loopback for a folder."""

import base64
import re
import threading
from contextlib import contextmanager, suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


@contextmanager
def serving(folder, ranges=True, password=None):
    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def handle(self):
            with suppress(ConnectionError):  # a client may want the headers alone
                super().handle()

        def do_GET(self):
            wanted = "Basic " + base64.b64encode(f"me:{password}".encode()).decode()
            if password and self.headers["Authorization"] != wanted:
                return self.send_error(401)
            span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
            if not (ranges and span):
                return super().do_GET()
            data = Path(self.translate_path(self.path)).read_bytes()[
                int(span[1]) : int(span[2]) + 1
            ]
            self.send_response(206)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            return self.wfile.write(data)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
