#!/usr/bin/env bash
# Lays out all that the image holds: the binary, the libraries that it links, the system's roots of trust, and an empty
# data folder. Usage, as root: rootfs.sh BINARY FOLDER
set -euo pipefail
binary=$1 root=$2
umask 022

install -D --strip "$binary" "$root/usr/local/bin/sluicegate"
for file in $(ldd "$binary" | grep -o '/[^ ]*') /etc/ssl/certs/ca-certificates.crt; do
  install -D "$file" "$root$file"
done
echo 'hosts: files dns' >"$root/etc/nsswitch.conf"
# A new named volume takes the owner of the folder that it is mounted on. Without this, that would be root.
install -d -o 65532 -g 65532 "$root/var/lib/sluicegate"
