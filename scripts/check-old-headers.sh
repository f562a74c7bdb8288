#!/usr/bin/env bash
# Compiles every C file against Debian 11's headers, which are as old as Ubuntu 22.04's or older. Nothing is linked or
# installed. It needs apt, and keeps what it downloads in build-old-headers.
set -euo pipefail
cd "$(dirname "$0")/.."
root=$PWD/build-old-headers

# The -dev packages that a build installs.
packages=$(awk '$1 == "build" && $4 ~ /-dev$/ { print $4 }' scripts/install-packages.sh | sed 's/^libjpeg-dev$/libjpeg62-turbo-dev/')
packages="$packages linux-libc-dev"

fetch() {
    rm -rf "$root"
    mkdir -p "$root"/{lists/partial,cache,packages}
    # A release moves to the archive some time after its support ends.
    for host in deb.debian.org archive.debian.org; do
        echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] http://$host/debian bullseye main" \
            >"$root/sources.list"
        apt=(apt-get -qq "-oDir::Etc::SourceList=$root/sources.list" -oDir::Etc::SourceParts=-
            "-oDir::State::Lists=$root/lists" -oDir::State::Status=/dev/null "-oDir::Cache=$root/cache"
            -oAPT::Sandbox::User="$(id -un)" -oAcquire::Check-Valid-Until=false)
        "${apt[@]}" update && break
    done
    # shellcheck disable=SC2086
    (cd "$root/packages" && "${apt[@]}" download $packages)
    for package in "$root"/packages/*.deb; do dpkg-deb --extract "$package" "$root"; done
    echo "$packages" >"$root/fetched"
}
[ "$(cat "$root/fetched" 2>/dev/null)" = "$packages" ] || fetch

include=$root/usr/include
flags=(-std=c11 -D_GNU_SOURCE -fsyntax-only -Wall -Werror -Iinclude -Isrc -nostdinc -isystem "$(cc -print-file-name=include)"
    -isystem "$include" -isystem "$include/$(cc -print-multiarch)" -isystem "$include/libpng16" -isystem "$include/editline")
find src -name '*.c' -not -path '*/cuda/*' -print0 | xargs -0 -n 32 -P "$(nproc)" cc "${flags[@]}"
