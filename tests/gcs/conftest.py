"""Each test in this folder runs in a pytest of its own, in a network namespace, with an empty `gs://bucket`.

Fixtures are set up outside the namespace too, so only a test's body may touch `gs://`.
"""

import subprocess
import sys

import pytest

from tests.gcs import namespace


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if namespace.inside():
        return None
    if not namespace.available():
        pytest.skip(f"gs:// clients need a network namespace, and `{' '.join(namespace.UNSHARE)}` fails here")
    command = [sys.executable, "-m", "pytest", "-q", "-m", "", "-p", "no:cacheprovider", pyfuncitem.nodeid]
    result = namespace.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=300)
    if result.returncode:
        pytest.fail(result.stdout, pytrace=False)
    return True
