"""The names that Kubernetes takes, checked in the settings and in a stored handle."""

import re
from collections.abc import Iterator

from ...common.errors import InputError
from ..launcher import Handle
from .manifest import volume_source
from .settings import KubernetesSettings

# A pod's name adds the slice, the index and a suffix to the job's, and must fit in 63 characters.
_JOB_NAME = (
    r"[a-z]([-a-z0-9]{0,38}[a-z0-9])?",
    "up to 40 lower-case letters, digits and hyphens, a letter first",
)
_WORD = r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", "up to 63 lower-case letters, digits and inner hyphens"
_DOTTED = rf"(?!.{{254}}){_WORD[0]}(\.{_WORD[0]})*", "lower-case letters, digits, and inner hyphens and dots"
_VALUE = r"([A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?)?", "up to 63 letters, digits, and inner `-`, `_` and `.`"
_KEY = rf"({_DOTTED[0]}/)?(?=.){_VALUE[0]}", "a name such as example.com/pool"
_QUANTITY = r"\d+(\.\d+)?([KMGTPE]i|[mkMGTPE]|e\d+)?", "a quantity such as 32 or 400Gi"
_IMAGE = r"(?:[\w.-]+(:\d+)?/)?[a-z0-9][-a-z0-9_./]*(:\w[-\w.]*)?(@\w+:\w+)?", "a name such as team/meshrun:1"
_MOUNT = r"(?s)/(?!(meshrun|dev/shm)/?$).+", "an absolute path other than /meshrun and /dev/shm"
_CAPABILITY = r"[A-Z_]+", "a name such as IPC_LOCK"

_STORED = {"name": _JOB_NAME[0], "kind": "job|jobset"}
_STORED_IF_KNOWN = {"namespace": _WORD[0], "context": r"[^\0\ud800-\udfff]+"}


def check_names(s: KubernetesSettings, name: str) -> None:
    for flag, text, (pattern, rule) in _names(s, name):
        if text is not None and not re.fullmatch(pattern, text, re.ASCII):
            raise InputError(f"--{flag}: Kubernetes would refuse {text!r}. Use {rule}.")


def check_handle(handle: Handle) -> None:
    """The folder may be someone else's, and a flag such as `--kubeconfig` would have kubectl run their program."""
    known = {key: pattern for key, pattern in _STORED_IF_KNOWN.items() if handle.get(key) is not None}
    for key, pattern in (_STORED | known).items():
        if not (isinstance(text := handle.get(key), str) and re.fullmatch(pattern, text, re.ASCII)):
            raise InputError(
                f"launch.json is damaged: {text!r} cannot be a Kubernetes job's {key}. "
                "Delete it once its job has ended."
            )


def _names(s: KubernetesSettings, name: str) -> Iterator[tuple[str, str | None, tuple[str, str]]]:
    yield "name", name, _JOB_NAME
    yield "image", s.image, _IMAGE
    yield "namespace", s.namespace, _WORD
    yield "service-account", s.service_account, _DOTTED
    yield from (("queue", s.queue, rule) for rule in (_DOTTED, _VALUE))
    for path, text in s.volumes.items():
        yield "volumes", path, _MOUNT
        yield "volumes", volume_source(text).get("persistentVolumeClaim", {}).get("claimName"), _DOTTED
    for flag in ("resources", "node_selector", "tolerations", "annotations"):
        yield from ((flag.replace("_", "-"), key, _KEY) for key in getattr(s, flag))
    yield from (("resources", amount, _QUANTITY) for amount in s.resources.values())
    yield from (("node-selector", value, _VALUE) for value in s.node_selector.values())
    yield from (("capabilities", capability, _CAPABILITY) for capability in s.capabilities)
