"""Reaches `s3://` through s3fs, with AWS's usual credentials and settings."""

import functools
import io
import os
from typing import Any

from fsspec.asyn import sync, sync_wrapper

from .errors import InputError, RunError, reason_of

try:
    import s3fs
    from botocore import exceptions
except ImportError as error:
    raise InputError(f"s3:// needs s3fs ({error}). Install it: pip install 'meshrun[s3]'") from None

_SMALL_BYTES = 1 << 20
_CREDENTIALS = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY or AWS_PROFILE, or give the machine a role."


class ConnectionFailedError(RunError, ConnectionError):
    """The server gave no answer to go by. It says nothing of what is stored."""


class FileSystem(s3fs.S3FileSystem):
    """s3fs for files that others are rewriting, with errors that say what to do."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._reached: set[str | None] = set()

    async def _call_s3(self, method: str, *defaults: Any, **request: Any) -> Any:
        bucket = request.get("Bucket")
        try:
            answer = await super()._call_s3(method, *defaults, **request)
        except (OSError, ValueError, exceptions.BotoCoreError, exceptions.ClientError) as error:
            raise self._explained(error, request) from None
        self._reached.add(bucket)
        for refused in answer.get("Errors", ()):  # Of a deletion, which s3fs would take for done.
            raise PermissionError(f"cannot delete s3://{bucket}/{refused['Key']}: {refused['Message']}")
        return answer

    call_s3 = sync_wrapper(_call_s3)

    def _explained(self, error: Exception, request: dict[str, Any]) -> Exception:
        bucket, response = request.get("Bucket"), getattr(error.__cause__, "response", {})
        code, status = response.get("Error", {}).get("Code"), _status(response)
        if "IfNoneMatch" in request and status in (409, 412):
            return FileExistsError(f"s3://{bucket}/{request['Key']}")
        if status in (412, 416) or (status == 404 and code != "NoSuchBucket"):
            return error
        # Once a bucket has answered, the user's input was right, and a restart may help.
        if bucket not in self._reached and "Body" not in request and (problem := _problem(error, status)):
            return InputError(f"s3://{bucket}: {problem}")
        if status in (403, 404):
            return error
        return ConnectionFailedError(
            f"s3://{bucket} cannot be reached ({reason_of(error)}). "
            "Check the network, the credentials, AWS_REGION and AWS_ENDPOINT_URL."
        )

    def _open(self, path: str, mode: str = "rb", *arguments: Any, **options: Any) -> Any:
        """s3fs asks for the size first, and fails if a claim or a segment is rewritten before it reads."""
        if mode == "rb" and (content := sync(self.loop, self._read_if_small, path)) is not None:
            return io.BytesIO(content)
        return super()._open(path, mode, *arguments, **options)

    async def _read_if_small(self, path: str) -> bytes | None:
        bucket, key, _ = self.split_path(path)
        if not key:
            raise IsADirectoryError(path)
        answer = await self._call_s3("get_object", Bucket=bucket, Key=key)
        try:
            return await answer["Body"].read() if answer["ContentLength"] <= _SMALL_BYTES else None
        except Exception:  # s3fs's own reader tries again.
            return None
        finally:
            answer["Body"].close()

    async def _cat_file(self, path: str, *arguments: Any, **options: Any) -> Any:
        """In one request, without first asking whether the file is large enough to divide."""
        return await super()._cat_file(path, *arguments, **options | {"max_concurrency": 1})

    def makedirs(self, path: str, exist_ok: bool = False) -> None:
        """Orbax and JAX make folders, for which s3fs would try to create the bucket."""

    def mv(self, path1: str, path2: str, *_: Any, **__: Any) -> None:
        """s3fs would try to copy the folders too, which are no objects."""
        files, start = self.find(path1), len(self._strip_protocol(path1))
        self.copy(files, [path2 + file[start:] for file in files], on_error="raise")
        self.rm(files)

    def reach(self, bucket: str, prefix: str) -> None:
        """Raises unless the bucket answers, or has before."""
        if bucket not in self._reached:
            self.call_s3("list_objects_v2", Bucket=bucket, Prefix=prefix, MaxKeys=1)


def file_system() -> FileSystem:
    return _file_system(os.getpid())  # Its event loop does not survive a fork.


@functools.cache
def _file_system(_: int) -> FileSystem:
    return FileSystem(
        use_listings_cache=False,
        default_block_size=5 << 20,
        client_kwargs={"region_name": region()},
        skip_instance_cache=True,
    )


def region() -> str | None:
    return os.environ.get("AWS_REGION") or None  # botocore reads only AWS_DEFAULT_REGION.


def _status(response: dict[str, Any]) -> int | None:
    return response.get("ResponseMetadata", {}).get("HTTPStatusCode")


def _problem(error: Exception, status: int | None) -> str | None:
    """What is wrong with the user's settings, if anything is."""
    if isinstance(error, exceptions.NoCredentialsError):
        return f"there are no AWS credentials. {_CREDENTIALS}"
    if status == 404:
        return "there is no such bucket. Check its name and AWS_ENDPOINT_URL, or create it."
    if status in (400, 403):
        return (
            f"the server refused the request ({reason_of(error).rstrip('.')}). Check AWS_REGION, "
            "and that the credentials are right, have not expired, and may list and read the bucket."
        )
    if isinstance(error, exceptions.ParamValidationError):
        return "no bucket can have that name. Write s3://BUCKET/FOLDER."
    if status or isinstance(error, OSError | exceptions.ConnectionError | exceptions.HTTPClientError):
        return None
    return f"{reason_of(error).rstrip('.')}. Check the AWS_ variables and ~/.aws/config."
