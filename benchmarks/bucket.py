"""As a program: serves a folder as an S3 bucket on loopback, with a delay for each request.

The test suite's S3 server copies a whole object for each range, which would hide the delay.
"""

import sys
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote, urlsplit


class Bucket(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True
    root, delay = Path(), 0.0

    def do_GET(self) -> None:
        time.sleep(self.delay)
        url = urlsplit(self.path)
        path = self.root / unquote(url.path).lstrip("/").partition("/")[2]
        if "list-type" in (query := parse_qs(url.query)):
            page = self.listing(query.get("prefix", [""])[0]).encode()
            self.start(200, len(page))
            self.wfile.write(page)
        elif path.is_file():
            self.send_file(path)
        else:
            self.start(404, 0)

    do_HEAD = do_GET

    def send_file(self, path: Path) -> None:
        size, asked = path.stat().st_size, self.headers.get("Range")
        first, last = map(int, asked[len("bytes=") :].split("-")) if asked else (0, size - 1)
        length = min(last + 1, size) - first
        self.start(206 if asked else 200, length, {"ETag": '"1"', "Last-Modified": formatdate(0)})
        if self.command == "GET":
            with path.open("rb") as file:
                self.connection.sendfile(file, first, length)

    def listing(self, prefix: str) -> str:
        folder = prefix[: prefix.rfind("/") + 1]
        rows = []
        for path in sorted((self.root / folder).glob("*")):
            if not (key := folder + path.name).startswith(prefix):
                continue
            if path.is_dir():
                rows.append(f"<CommonPrefixes><Prefix>{quote(key)}/</Prefix></CommonPrefixes>")
            else:
                facts = f'<Size>{path.stat().st_size}</Size><ETag>"1"</ETag>'
                rows.append(f"<Contents><Key>{quote(key)}</Key>{facts}</Contents>")
        head = f"<KeyCount>{len(rows)}</KeyCount><EncodingType>url</EncodingType>"
        return f"<ListBucketResult>{head}{''.join(rows)}</ListBucketResult>"

    def start(self, code: int, length: int, headers: dict | None = None) -> None:
        self.send_response(code)
        for name, value in {"Content-Length": length, **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *arguments: object) -> None:
        pass


if __name__ == "__main__":
    Bucket.root, Bucket.delay = Path(sys.argv[1]), float(sys.argv[2])
    ThreadingHTTPServer.request_queue_size = 128
    server = ThreadingHTTPServer(("127.0.0.1", 0), Bucket)
    print(server.server_port, flush=True)
    server.serve_forever()
