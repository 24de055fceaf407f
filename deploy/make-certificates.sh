#!/bin/sh
# Usage: make-certificates.sh FILE [DAYS]
#
# Writes a Dask configuration with a new certificate authority, certificate and private key in it.
# The scheduler, the workers and the clients all use this one file, through DASK_CONFIG=FILE.
# Dask knows no roles: any certificate that it accepts can run code, and so read any other key.
set -eu
target=${1:?usage: make-certificates.sh FILE [DAYS]}
days=${2:-365}
case $target in
    *.yaml) ;;
    *) echo "$target: the name must end in .yaml" >&2; exit 2 ;;
esac
if [ -e "$target" ]; then
    echo "$target exists, and a cluster may be using it: remove it first" >&2
    exit 2
fi

umask 077
work=$(mktemp -d)
# The authority's key goes too, so no other certificate can ever be signed.
trap 'rm -rf "$work"' EXIT

quietly() { "$@" 2>"$work/log" || { cat "$work/log" >&2; exit 1; }; }
request() { quietly openssl req -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes "$@"; }
inline() { echo "$1: |"; sed 's/^/          /' "$work/$2"; }

request -x509 -days "$days" -subj "/CN=voxmill authority" -keyout "$work/ca.key" -out "$work/ca.pem" \
    -addext keyUsage=critical,keyCertSign
request -subj /CN=voxmill -keyout "$work/key.pem" -out "$work/request.pem"
printf '%s\n' basicConstraints=CA:FALSE extendedKeyUsage=serverAuth,clientAuth >"$work/uses"
quietly openssl x509 -req -in "$work/request.pem" -days "$days" -extfile "$work/uses" \
    -CA "$work/ca.pem" -CAkey "$work/ca.key" -set_serial 1 -out "$work/cert.pem"

sed 's/^/        /' "$(dirname "$0")/../voxmill/cluster/tls_errors.py" >"$work/preload"

{
    sed "/inserts voxmill/r $work/preload" "$(dirname "$0")/dask.yaml"
    echo "    tls:"
    inline "      ca-file" ca.pem
    for role in scheduler worker client; do
        echo "      $role:"
        inline "        cert" cert.pem
        inline "        key" key.pem
    done
} >"$work/config"
cp "$work/config" "$target"
echo "Wrote $target, valid for $days days. It holds a private key: whoever has it can run code."
