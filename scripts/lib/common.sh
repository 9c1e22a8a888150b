# shellcheck shell=bash
# Helpers for the scripts beside this folder. They run from the repository's root.

target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
export target

say() { printf '%s: %s\n' "${0##*/}" "$*" >&2; }
die() { say "$@" && exit 1; }

# Prints the calling script's opening comment.
usage() { sed -n '2,/^[^#]/s/^# \{0,1\}//p' "scripts/${0##*/}" && exit 0; }

# Installs those of the named Debian packages that are missing.
need_packages() {
    local package missing=() sudo=()
    for package; do
        dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    command -v apt-get >/dev/null || die "install these, or your system's equivalents: ${missing[*]}"
    ((EUID == 0)) || sudo=(sudo)
    say "installing ${missing[*]}"
    "${sudo[@]}" apt-get update -qq >&2
    "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >&2
}

# PVM offers /dev/kvm, but emulates a guest's kernel mode so slowly that Linux never finishes booting.
kvm_boots_linux() { [[ -r /dev/kvm && -w /dev/kvm && ! -d /sys/module/kvm_pvm ]]; }
