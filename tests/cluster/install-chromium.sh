#!/usr/bin/env bash
# Installs Debian's Chromium, unless one is on PATH. Playwright's own would be a download from outside apt.
set -euo pipefail
command -v chromium >/dev/null && exit

apt=(apt-get -qq -o DPkg::Lock::Timeout=300)
"${apt[@]}" update || true # It waits for no lock, and another test may be updating.
DEBIAN_FRONTEND=noninteractive "${apt[@]}" install -y --no-install-recommends chromium fonts-liberation
