#!/usr/bin/env bash
# Has a gateway download its default embedding model, into a folder that HF_HUB_CACHE can then name.
# Usage: fetch-model.sh BINARY FOLDER
set -euo pipefail
binary=$1 folder=$2 work=$(mktemp -d)

echo '{pools: {none: {queue: {cold_start_wait: 1s}}}, cache: {semantic: {mode: shadow}}}' >"$work/policy.yaml"
touch "$work/log"
HF_HUB_CACHE=$folder "$binary" serve --policy "$work/policy.yaml" --listen 0 --admin 0 2>"$work/log" &
gateway=$!
trap 'kill -INT $gateway; wait; rm -r "$work"' EXIT
while kill -0 $gateway && ! grep -qE 'model is loaded|has no model' "$work/log"; do sleep 0.2; done
cat "$work/log" >&2
grep -q 'model is loaded' "$work/log"
chmod -R a+rX "$folder"
