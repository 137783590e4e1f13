#!/usr/bin/env bash
# Makes a checkout ready: system packages, dependencies, the native parts and the library.
# Each argument names a list in packages/. Steps that are already done are skipped.
set -euo pipefail
cd "$(dirname "$0")/.."

missing=()
for list in "$@"; do
  while read -r package; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
      missing+=("$package")
  done <".config/packages/$list.txt"
done

if ! command -v apt-get >/dev/null; then
  echo "This is no Debian or Ubuntu. Make sure that it has the likes of: ${missing[*]}" >&2
elif ((${#missing[@]} > 0)) || ! compgen -G '/var/lib/apt/lists/*Packages*' >/dev/null; then
  # The guest's kernel comes from the package lists too, so they must be there.
  install="apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq"
  install+=" --no-install-recommends ${missing[*]}"
  echo "Installing system packages: ${missing[*]}" >&2
  if ((EUID == 0)); then
    bash -c "$install" >/dev/null
  elif ! command -v sudo >/dev/null || ! sudo bash -c "$install" >/dev/null; then
    printf "Run this as root, and then try again:\n\n  bash -c '%s'\n" "$install" >&2
    exit 1
  fi
fi

[[ node_modules/.package-lock.json -nt package-lock.json ]] || npm ci --ignore-scripts --loglevel=error
npm run -s build
