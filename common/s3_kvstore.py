"""Gives TensorStore the S3 server and the credentials that s3fs has.

By itself it reads neither AWS_ENDPOINT_URL nor a profile's endpoint, and its search for credentials logs five
errors at each opening on a machine without ~/.aws.
"""

import atexit
import functools
import json
import re
import secrets
import tempfile
import threading
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any

from . import s3

# There TensorStore finds a bucket's region and address by itself.
_COMMERCIAL_AWS = re.compile(r"https://s3(\.(?!us-gov)[\w-]+)?\.amazonaws\.com")
_LOAN = timedelta(minutes=9)  # botocore renews credentials that have under ten minutes left.


def spec(bucket: str, path: str) -> dict[str, Any]:
    """To be opened in a context that has `resources()`."""
    store: Any = s3.file_system()
    store.reach(bucket, path)  # TensorStore would retry for minutes before it gave a cause.
    found = {"driver": "s3", "bucket": bucket, "path": path}
    if not _COMMERCIAL_AWS.fullmatch(endpoint := store.s3.meta.endpoint_url):
        found["endpoint"] = endpoint.rstrip("/")
        if region := s3.region() or store.session.get_config_variable("region"):
            found["aws_region"] = region
    return found


@functools.cache
def resources() -> dict[str, Any]:
    """They hold no secret, as TensorStore's errors quote them."""
    import botocore.session

    if not (credentials := botocore.session.get_session().get_credentials()):
        return {"aws_credentials": {"type": "anonymous"}}
    if credentials.method == "env":
        return {"aws_credentials": {"type": "environment"}}
    return {"aws_credentials": _Lender(credentials).start()}


class _Lender(ThreadingTCPServer):
    """Serves botocore's credentials as ECS serves a container's: on loopback, to whoever can read a private file.

    So roles, profiles and single sign-on work alike for both clients.
    """

    daemon_threads = True

    def __init__(self, credentials: Any) -> None:
        super().__init__(("127.0.0.1", 0), _Loan)
        self.credentials, self.token = credentials, secrets.token_hex().encode()
        self._token_file = tempfile.NamedTemporaryFile(prefix="meshrun-aws-", buffering=0)  # noqa: SIM115
        self._token_file.write(self.token)
        atexit.register(self._token_file.close)

    def start(self) -> dict[str, str]:
        threading.Thread(target=self.serve_forever, name="AWS credentials", daemon=True).start()
        endpoint = f"http://127.0.0.1:{self.server_address[1]}/"
        return {"type": "ecs", "endpoint": endpoint, "auth_token_file": self._token_file.name}


class _Loan(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        lender: Any = self.server
        if not secrets.compare_digest(self.headers.get("Authorization", "").encode(), lender.token):
            return self.send_error(403)
        now = lender.credentials.get_frozen_credentials()
        keys = {"AccessKeyId": now.access_key, "SecretAccessKey": now.secret_key, "Token": now.token or ""}
        body = json.dumps(keys | {"Expiration": f"{datetime.now(UTC) + _LOAN:%Y-%m-%dT%H:%M:%SZ}"}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *_: Any) -> None:
        pass
