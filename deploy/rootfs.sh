#!/usr/bin/env bash
# Lays out all that the image holds: the binary, the libraries that it links, and the system's roots of trust.
# Usage: rootfs.sh BINARY FOLDER
set -euo pipefail
binary=$1 root=$2
umask 022

install -D --strip "$binary" "$root/usr/local/bin/sluicegate"
for file in $(ldd "$binary" | grep -o '/[^ ]*') /etc/ssl/certs/ca-certificates.crt; do
  install -D "$file" "$root$file"
done
echo 'hosts: files dns' >"$root/etc/nsswitch.conf"
