#!/bin/sh
# Usage: uninstall.sh PREFIX
# Removes what cmake/install.cmake puts there. Models, chats and adapters are elsewhere, and stay.
set -eu
cd "$1"
rm -rf include/gesso lib/cmake/gesso share/doc/gesso
rm -f bin/gesso lib/libgesso.a lib/libgesso.so* lib/libgesso-cuda.so lib/pkgconfig/gesso.pc \
    lib/systemd/system/gesso.service share/man/man1/gesso.1 share/bash-completion/completions/gesso \
    share/zsh/site-functions/_gesso share/fish/vendor_completions.d/gesso.fish
