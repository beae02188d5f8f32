"""A web server that answers at once, and compresses each upload in a pool.

    python examples/http_offload.py FOLDER
    curl --data-binary @big.log localhost:8000     # 202, and the path of the result
    curl localhost:8000/PATH                       # 202 until it is ready, then the .xz file

On Ctrl-C or SIGTERM it takes no more uploads, finishes those that it accepted, and exits.
"""

import argparse
import contextlib
import lzma
import re
import signal
import uuid
from concurrent.futures import Future
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import mpqueue

LARGEST_UPLOAD = 64 * 2**20


def compress(upload: bytes, path: Path) -> None:
    unfinished = path.with_suffix(".tmp")
    unfinished.write_bytes(lzma.compress(upload))
    unfinished.replace(path)


class Server(ThreadingHTTPServer):
    daemon_threads = False  # so that closing waits for the requests under way

    def __init__(self, port: int, pool: mpqueue.Pool, folder: Path) -> None:
        super().__init__(("127.0.0.1", port), Handler)
        self.pool, self.folder = pool, folder
        self.unfinished: dict[str, Future] = {}

    def accept_upload(self, upload: bytes) -> str:
        name = f"{uuid.uuid4().hex}.xz"
        job = self.pool.options(time_limit=300, block=False).submit(compress, upload, self.folder / name)
        self.unfinished[name] = job
        job.add_done_callback(lambda job: job.exception() or self.unfinished.pop(name))
        return name


class Handler(BaseHTTPRequestHandler):
    server: Server
    timeout = 10

    def do_POST(self) -> None:
        length = self.headers.get("Content-Length", "")
        if not length.isdecimal():
            return self.send_error(HTTPStatus.LENGTH_REQUIRED)
        if int(length) > LARGEST_UPLOAD:
            return self.send_error(HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
        if len(upload := self.rfile.read(int(length))) < int(length):
            return self.send_error(HTTPStatus.BAD_REQUEST, "The upload was cut short")
        try:
            self.reply(HTTPStatus.ACCEPTED, f"/{self.server.accept_upload(upload)}\n".encode())
        except mpqueue.QueueFull:
            self.send_error(HTTPStatus.SERVICE_UNAVAILABLE, "Too many uploads are waiting")

    def do_GET(self) -> None:
        name = self.path[1:]
        if job := self.server.unfinished.get(name):
            if job.done() and job.exception():
                return self.send_error(HTTPStatus.INTERNAL_SERVER_ERROR, explain=str(job.exception()))
            self.reply(HTTPStatus.ACCEPTED, b"not ready\n")
        elif re.fullmatch(r"[0-9a-f]{32}\.xz", name) and (self.server.folder / name).exists():
            self.reply(HTTPStatus.OK, (self.server.folder / name).read_bytes(), "application/x-xz")
        else:
            self.send_error(HTTPStatus.NOT_FOUND)

    def reply(self, status: HTTPStatus, body: bytes, kind: str = "text/plain") -> None:
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path, default="uploads", help="default: %(default)s")
    parser.add_argument("--port", type=int, default=8000, help="0 picks a free one; default: %(default)s")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        mpqueue.Pool(max_pending=100) as pool,
        Server(arguments.port, pool, arguments.folder) as server,
        contextlib.suppress(KeyboardInterrupt),  # ends here, so the pool drains instead of stopping
    ):
        print(f"listening on http://127.0.0.1:{server.server_port}", flush=True)
        server.serve_forever()


if __name__ == "__main__":
    main()
