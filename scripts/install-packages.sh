#!/bin/sh
# Usage: install-packages.sh GROUP...
# Installs what is missing from those groups on Debian and Ubuntu. Elsewhere it names what is missing, and fails.
set -eu

# group, kind, name, Debian's package
needs='
build   program  cc            gcc
build   header   stdio.h       libc6-dev
build   header   gif_lib.h     libgif-dev
build   header   csv.h         libcsv-dev
build   program  cmake         cmake
build   program  ninja         ninja-build
build   program  pkg-config    pkg-config
build   library  jansson       libjansson-dev
build   library  libcurl       libcurl4-openssl-dev
build   library  libedit       libedit-dev
build   library  libgit2       libgit2-dev
build   library  libjpeg       libjpeg-dev
build   library  libmicrohttpd libmicrohttpd-dev
build   library  libpcre2-8    libpcre2-dev
build   library  libpng        libpng-dev
build   library  libutf8proc   libutf8proc-dev
build   library  libwebpdemux  libwebp-dev
build   library  libzstd       libzstd-dev
build   library  nettle        nettle-dev
build   library  sqlite3       libsqlite3-dev
build   library  yajl          libyajl-dev
build   debian   certificates  ca-certificates
build   debian   marked        libjs-marked
build   debian   DOMPurify     node-dompurify
build   debian   highlight.js  libjs-highlight.js
build   debian   KaTeX         libjs-katex
build   program  pdftotext     poppler-utils
cuda    program  g++           g++
check   library  cmocka        libcmocka-dev
test    library  cmocka        libcmocka-dev
test    program  chromium      chromium
test    program  curl          curl
test    program  haproxy       haproxy
test    program  jq            jq
test    program  git           git
test    program  openssl       openssl
test    program  tmux          tmux
package program  dpkg-shlibdeps dpkg-dev
package program  file          file
fuzz    program  clang         clang
fuzz    debian   libFuzzer     libclang-rt-dev
python  module   ensurepip     python3-venv
lint    program  clang-format  clang-format
lint    program  clang-tidy    clang-tidy
lint    program  git           git
'

PATH=$PATH:/usr/sbin
have_program() { command -v "$1" >/dev/null 2>&1; }

# Usage: have KIND NAME PACKAGE
have() {
    case $1 in
    program) have_program "$2" ;;
    header) echo "#include <$2>" | cc -E - >/dev/null 2>&1 ;;
    library) pkg-config --exists "$2" 2>/dev/null ;;
    module) python3 -c "import $2" 2>/dev/null ;;
    debian) ! have_program apt-get || dpkg-query -W -f '${Status}' "$3" 2>/dev/null | grep -q 'ok installed' ;;
    esac
}

# nvcc is never installed here, but where it is present it needs a C++ compiler.
if have_program nvcc || [ -x /usr/local/cuda/bin/nvcc ]; then set -- "$@" cuda; fi

names='' packages=''
while read -r group kind name package; do
    case " $* " in *" $group "*) ;; *) continue ;; esac
    [ -n "$group" ] || continue
    have "$kind" "$name" "$package" && continue
    names="$names${names:+, }$name ($kind)"
    packages="$packages $package"
done <<END
$needs
END
[ -n "$packages" ] || exit 0

if ! have_program apt-get; then
    echo "Install these with your system's package manager, libraries with their headers: $names." >&2
    echo "On Debian they are:$packages" >&2
    exit 1
fi
as_root=''
if [ "$(id -u)" != 0 ]; then
    as_root=sudo
    if ! have_program sudo; then
        echo "Some packages are missing. As root, run: apt-get install$packages" >&2
        exit 1
    fi
fi
echo "Installing:$packages" >&2
# One broken source fails the update, though the others may have all that is needed.
$as_root apt-get update -qq || true
# shellcheck disable=SC2086
$as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $packages
