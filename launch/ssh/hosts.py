"""Host names, from a flag or a file. They reach ssh's command line, so only plain ones pass."""

import codecs
import contextlib
import ipaddress
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from ...common.errors import InputError

_NAME = re.compile(r"\w[\w.-]*", re.ASCII)
# Such as MPI's `slots=8`: one process drives all of a host's devices.
_ATTRIBUTE = re.compile(r"\s[\w-]+\s*=\s*\S+")


def is_address(text: str) -> bool:
    with contextlib.suppress(ValueError):
        return not ipaddress.IPv6Address(text).scope_id
    return bool(_NAME.fullmatch(text))


def checked_hosts(entries: Sequence[str]) -> tuple[str, ...]:
    hosts = tuple(host.strip() for entry in entries for host in entry.split(",") if host.strip())
    for host in hosts:
        _check(host)
    if repeated := [host for host, count in Counter(hosts).items() if count > 1]:
        raise InputError(f"{repeated[0]} is listed twice. One process drives all of a host's devices.")
    return hosts


def read_host_file(name: str) -> tuple[str, ...]:
    try:
        data = Path(name).expanduser().read_bytes()
    except OSError as error:
        raise InputError(f"cannot read the host file {name}: {error.strerror}.") from None
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    hosts = []
    for number, line in enumerate(data.decode(encoding, errors="replace").splitlines(), 1):
        if host := _ATTRIBUTE.sub("", line.partition("#")[0]).strip():
            _check(host, f"{name}, line {number}: ")
            hosts.append(host)
    if not hosts:
        raise InputError(f"the host file {name} names no host. Write one on each line.")
    return tuple(dict.fromkeys(hosts))  # A scheduler's node file repeats each host for every slot.


def _check(host: str, where: str = "") -> None:
    user, at, address = host.rpartition("@")
    if not is_address(address) or (at and not _NAME.fullmatch(user)):
        raise InputError(
            f"{where}{host[:80]!r} is not HOST or USER@HOST. Set ports and keys in ~/.ssh/config."
        )
