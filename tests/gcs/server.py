"""A Cloud Storage server in memory: as much of the JSON API as gcsfs, TensorStore and Orbax use.

It has two buckets, `bucket` and `read-only`. `GET /writes` lists each write's object name and size, and
`GET /requests` every method and address. After `POST /stall`, the next request is never answered.
"""

import base64
import contextlib
import hashlib
import itertools
import json
import re
import threading
from dataclasses import dataclass
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

PAGE = 20  # Far below the real 1,000, so that small tests page too.


class Reply(NamedTuple):
    status: int
    body: bytes | dict | list = b""
    headers: dict[str, str] = {}  # noqa: RUF012


class Refusal(Exception):
    """Its arguments are an HTTP status and a message."""


@dataclass(frozen=True)
class Blob:
    bucket: str
    name: str
    data: bytes
    generation: int
    written: str

    def resource(self) -> dict:
        return {
            "kind": "storage#object",
            "bucket": self.bucket,
            "name": self.name,
            "size": str(len(self.data)),
            "generation": str(self.generation),
            "metageneration": "1",
            "md5Hash": base64.b64encode(hashlib.md5(self.data).digest()).decode(),
            "timeCreated": self.written,
            "updated": self.written,
        }


class Storage:
    def __init__(self) -> None:
        self.buckets: dict[str, dict[str, Blob]] = {"bucket": {}, "read-only": {}}
        self.uploads: list[tuple[str, str, dict, bytearray]] = []
        self.writes: list[tuple[str, int]] = []
        self.requests: list[tuple[str, str]] = []
        self.stall = False
        self.settings = {"locationType": "region", "softDeletePolicy": {"retentionDurationSeconds": "604800"}}
        self.generations = itertools.count(1)

    def answer(self, method: str, url: str, headers, body: bytes) -> Reply:
        self.requests.append((method, url))
        parts = urlsplit(url)
        path = [unquote(part) for part in parts.path.strip("/").split("/")]
        try:
            return self.route(method, path, dict(parse_qsl(parts.query)), headers, body)
        except Refusal as refusal:
            status, message = refusal.args
            return Reply(status, b"" if status == 304 else {"error": {"code": status, "message": message}})

    def route(self, method: str, path: list[str], query: dict, headers, body: bytes) -> Reply:
        match method, path[1:] if path[0] == "download" else path:
            case "GET", ["writes"]:
                return Reply(200, self.writes)
            case "GET", ["requests"]:
                return Reply(200, self.requests[:-1])
            case "POST", ["stall"]:
                self.stall = True
                return Reply(204)
            case "GET", ["storage", "v1", "b", "read-only"]:
                raise Refusal(403, "Permission 'storage.buckets.get' denied.")
            case "GET" | "PATCH", ["storage", "v1", "b", bucket]:
                self.bucket(bucket)
                self.settings |= json.loads(body or "{}")
                return Reply(200, {"kind": "storage#bucket", "name": bucket, **self.settings})
            case "GET", ["storage", "v1", "b", bucket, "o"]:
                return self.listing(bucket, query)
            case "GET", ["storage", "v1", "b", bucket, "o", name]:
                blob = self.find(bucket, name, query)
                return download(blob, headers) if query.get("alt") == "media" else Reply(200, blob.resource())
            case "DELETE", ["storage", "v1", "b", bucket, "o", name]:
                self.find(bucket, name, query)
                del self.bucket(bucket)[name]
                return Reply(204)
            case "POST", ["storage", "v1", "b", bucket, "o", name, "moveTo", "o", target]:
                moved = self.write(bucket, target, self.find(bucket, name, {}).data, query)
                del self.bucket(bucket)[name]
                return Reply(200, moved)
            case "POST", ["storage", "v1", "b", bucket, "o", name, "rewriteTo", "b", other, "o", target]:
                copy = self.write(other, target, self.find(bucket, name, {}).data, query)
                return Reply(200, {"done": True, "resource": copy})
            case "POST", ["upload", "storage", "v1", "b", bucket, "o"]:
                return self.upload(bucket, query, headers, body)
            case "POST" | "PUT", ["resumable", number]:
                return self.upload_chunk(int(number), headers, body)
            case "DELETE", ["resumable", _]:
                return Reply(499)
            case "POST", ["batch", "storage", "v1"]:
                return self.batch(body)
        raise Refusal(404, f"The test server has no {method} /{'/'.join(path)}")

    def bucket(self, name: str) -> dict[str, Blob]:
        if name not in self.buckets:
            raise Refusal(404, "The specified bucket does not exist.")
        return self.buckets[name]

    def find(self, bucket: str, name: str, query: dict) -> Blob:
        blob = self.bucket(bucket).get(name)
        if blob is None or int(query.get("generation", blob.generation)) != blob.generation:
            raise Refusal(404, f"No such object: {bucket}/{name}")
        check_generation(blob.generation, query)
        return blob

    def write(self, bucket: str, name: str, data: bytes, query: dict) -> dict:
        if bucket == "read-only":
            raise Refusal(403, "Permission 'storage.objects.create' denied.")
        blobs = self.bucket(bucket)
        check_generation(blobs[name].generation if name in blobs else 0, query)
        now = datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        blobs[name] = Blob(bucket, name, data, next(self.generations), now)
        self.writes.append((name, len(data)))
        return blobs[name].resource()

    def listing(self, bucket: str, query: dict) -> Reply:
        prefix, delimiter = query.get("prefix", ""), query.get("delimiter")
        start, end = query.get("startOffset", ""), query.get("endOffset", "\U0010ffff")
        entries: dict[str, Blob | None] = {}  # None stands for a folder.
        for name, blob in self.bucket(bucket).items():
            if name.startswith(prefix) and start <= name < end:
                cut = name.find(delimiter, len(prefix)) if delimiter else -1
                entries |= {name: blob} if cut < 0 else {name[: cut + 1]: None}
        names = sorted(name for name in entries if name > query.get("pageToken", ""))
        page = names[: min(int(query.get("maxResults", PAGE)), PAGE)]
        found = {
            "kind": "storage#objects",
            "items": [blob.resource() for name in page if (blob := entries[name])],
            "prefixes": [name for name in page if not entries[name]],
            "nextPageToken": page[-1] if len(page) < len(names) else None,
        }
        return Reply(200, {key: value for key, value in found.items() if value})

    def upload(self, bucket: str, query: dict, headers, body: bytes) -> Reply:
        name = query.get("name")
        if query["uploadType"] == "resumable":
            self.uploads.append((bucket, name or json.loads(body)["name"], query, bytearray()))
            return Reply(
                200, b"", {"Location": f"http://{headers['Host']}/resumable/{len(self.uploads) - 1}"}
            )
        if query["uploadType"] == "multipart":
            boundary = body.split(None, 1)[0]
            newline = b"\r\n" if body.startswith(boundary + b"\r") else b"\n"
            metadata, body = (part.split(newline * 2, 1)[1] for part in body.split(newline + boundary)[:2])
            name = name or json.loads(metadata)["name"]
        return Reply(200, self.write(bucket, name, body, query))

    def upload_chunk(self, number: int, headers, body: bytes) -> Reply:
        bucket, name, query, data = self.uploads[number]
        span, total = headers["Content-Range"].removeprefix("bytes ").split("/")
        if body:
            data[int(span.split("-")[0]) :] = body
        if total == str(len(data)):
            return Reply(200, self.write(bucket, name, bytes(data), query))
        return Reply(308, b"", {"Range": f"bytes=0-{len(data) - 1}"} if data else {})

    def batch(self, body: bytes) -> Reply:
        statuses = [
            self.answer("DELETE", url, {}, b"").status for url in re.findall(r"DELETE (\S+)", body.decode())
        ]
        parts = [f"--part\r\nContent-Type: application/http\r\n\r\nHTTP/1.1 {s} -\r\n\r\n" for s in statuses]
        return Reply(
            200, "".join([*parts, "--part--"]).encode(), {"Content-Type": "multipart/mixed; boundary=part"}
        )


def check_generation(generation: int, query: dict) -> None:
    if int(query.get("ifGenerationMatch", generation)) != generation:
        raise Refusal(412, "At least one of the pre-conditions you specified did not hold.")
    if int(query.get("ifGenerationNotMatch", -1)) == generation:
        raise Refusal(304, "Not modified")


def download(blob: Blob, headers) -> Reply:
    size = len(blob.data)
    about = {"x-goog-generation": str(blob.generation), "x-goog-stored-content-length": str(size)}
    if "Range" not in headers:
        return Reply(200, blob.data, about)
    first, last = headers["Range"].removeprefix("bytes=").split("-")
    start = int(first) if first else max(size - int(last), 0)
    data = blob.data[start : int(last) + 1 if first and last else None]
    if not data:
        raise Refusal(416, "Request range not satisfiable")
    return Reply(206, data, about | {"Content-Range": f"bytes {start}-{start + len(data) - 1}/{size}"})


class Server(ThreadingHTTPServer):
    request_queue_size = 256  # TensorStore opens dozens of connections at once.

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.storage, self.lock = Storage(), threading.Lock()

    def server_bind(self) -> None:
        self.socket.bind(self.server_address)  # The base class also asks DNS for our name.
        self.server_address = self.socket.getsockname()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Server

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # gcsfs drops requests that it no longer needs.
            super().handle()

    def answer(self) -> None:
        length = int(self.headers.get("Content-Length", 0))
        if len(request := self.rfile.read(length)) < length:
            return  # The client was killed, and half an upload stores nothing.
        with self.server.lock:
            stalled, self.server.storage.stall = self.server.storage.stall, False
        if stalled:
            self.rfile.read()  # Until the client gives up.
            return
        with self.server.lock:
            status, body, headers = self.server.storage.answer(self.command, self.path, self.headers, request)
            if not isinstance(body, bytes):
                body, headers = json.dumps(body).encode(), {"Content-Type": "application/json"}
        self.send_response_only(status)
        for key, value in {**headers, "Content-Length": str(len(body))}.items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = answer
