# shellcheck shell=sh
# Starts a torpor sandbox on a CAPE node. Every value is an argument, so none is read as shell.
key=$0 meta=$1 workspace=$2 bundle=$3 address=$4 port=$5

# Some adapters ignore binds, and share the node's file system instead.
if [ -e "/agentix-meta/$key" ]; then
    meta=/agentix-meta bundle=${bundle:+/nix}
elif [ ! -e "$meta/$key" ]; then
    printf 'cannot see %s: its sandbox is gone, or cape.meta_root is not shared with this node and user\n' "$meta" >&2
    exit 1
fi
mkdir -p "$workspace" && cd "$workspace" || exit 1

host=$address
if [ -z "$host" ]; then
    for found in $(hostname -i 2>/dev/null); do
        case $found in 127.* | *:*) ;; *) host=${host:-$found} ;; esac
    done
fi
[ -n "$host" ] || host=$(hostname 2>/dev/null || uname -n)
printf 'AGENTIX_ENDPOINT %s %s\n' "$host" "$port" >"$meta/endpoint" || exit 1

[ -z "$bundle" ] || exec "$bundle/runtime/bootstrap.sh"
exec "$meta/torpor-guest" listen "${address:-0.0.0.0}" "$port" "$meta/secret"
