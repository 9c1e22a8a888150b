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

need_toolchain() {
    command -v cargo >/dev/null || die "cannot find cargo; install Rust 1.95 or later"
    command -v cc >/dev/null || need_packages gcc libc6-dev
}

# Fetches the program at $1 to $3, unless its SHA-256 is not $2.
download() {
    mkdir -p "$(dirname "$3")"
    curl --fail --location --no-progress-meter --output "$3.part" "$1" || { rm -f "$3.part" && die "cannot download $1"; }
    if [[ $(sha256sum <"$3.part") != "$2  -" ]]; then
        rm "$3.part"
        die "$1 does not have the SHA-256 $2, so it was discarded"
    fi
    chmod +x "$3.part" && mv "$3.part" "$3"
}

# Takes PROGRAM:PACKAGE pairs, and installs the packages whose programs are missing.
need_programs() {
    local pair packages=()
    for pair; do command -v "${pair%%:*}" >/dev/null || packages+=("${pair#*:}"); done
    need_packages "${packages[@]}"
}

# Makes $target/harnesses/$1, a virtual environment with what the other arguments ask of pip. Harbor needs Python 3.12, which uv
# fetches if the machine has none. `need_python_tools` provides uv.
need_environment() {
    local dir=$target/harnesses/$1 installed
    installed=$(printf '%s:' "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.12*/bin)
    [[ -x $dir/bin/python ]] || PATH=$installed$PATH uv venv --quiet --python 3.12 "$dir"
    uv pip install --quiet --compile-bytecode --python "$dir/bin/python" "${@:2}"
}

need_harnesses() { need_environment main --requirement tests/harnesses/requirements.txt --editable python; }

# Puts a virtual environment with the Python tools and SDKs first on PATH.
need_python_tools() {
    need_programs python3:python3
    python3 -c 'import ensurepip' 2>/dev/null || need_packages python3-venv
    [[ -x $target/venv/bin/pip ]] || python3 -m venv "$target/venv"
    PATH=$target/venv/bin:$PATH
    pip install --quiet --disable-pip-version-check -r scripts/requirements.txt -r tests/sdk/requirements.txt
}
