# shellcheck shell=bash
# The guests that the quick start and the tests run.

# Sets `guest_kernel` and `guest_root` to the default Debian guest's, which the program $1 makes once.
need_guest() {
    local paths
    need_packages mmdebstrap debian-archive-keyring e2fsprogs
    # These let mmdebstrap do without root.
    ((EUID == 0)) || need_packages uidmap fakeroot fakechroot
    paths=$("$1" template fetch) || exit
    guest_kernel=${paths%$'\n'*} guest_root=${paths#*$'\n'}
}

# Leaves one small container image in $target/images, as an OCI layout and as `docker save` writes it.
make_images() {
    local done=${target:?source common.sh first}/images
    local new=$done.new
    local image=$new/oci:v1 root=$new/bundle/rootfs
    need_packages umoci skopeo
    local recipe
    recipe=$(declare -f make_images | sha256sum)
    [[ -f $done/recipe && $(<"$done/recipe") == "$recipe" ]] && return
    rm -rf "$new" && mkdir -p "$new"
    umoci init --layout "$new/oci" && umoci new --image "$image"
    # With layers from tar, no root is needed to choose their files' owners.
    mkdir -p "$root/bin" "$root/srv" && touch "$root/srv/deleted"
    install /bin/busybox "$root/bin/busybox" && ln "$root/bin/busybox" "$root/bin/sh"
    tar -C "$root" --owner 0 --group 0 --mode go=rX -cf "$new/first.tar" .
    rm "$root/srv/deleted" && touch "$root/srv/.wh.deleted" && echo warm >"$root/srv/index.html"
    tar -C "$root" --owner 1000 --group 0 --mode go=rX -cf "$new/second.tar" srv/.wh.deleted srv/index.html
    umoci raw add-layer --image "$image" "$new/first.tar"
    umoci raw add-layer --image "$image" "$new/second.tar"
    umoci config --image "$image" --config.user 1000 --config.workingdir /srv --config.env GREETING=hello \
        --config.entrypoint={/bin/busybox,httpd} --config.cmd={-f,-p,127.0.0.1:8080}
    skopeo --insecure-policy copy --quiet "oci:$image" "docker-archive:$new/docker.tar:small:v1"
    rm -rf "$new"/{bundle,first.tar,second.tar} && echo "$recipe" >"$new/recipe"
    rm -rf "$done" && mv "$new" "$done"
}

# Leaves in $target/workbench an OCI image with the tools that agents use, under a layer of awkward files.
make_workbench() {
    local done=$target/workbench
    local new=$done.new recipe layer
    recipe=$(cat scripts/lib/workbench.sh <(declare -f make_workbench) | sha256sum)
    [[ -f $done/recipe && $(<"$done/recipe") == "$recipe" ]] && return
    say "making the tests' container image"
    rm -rf "$new" && mkdir -p "$new"
    local base tools
    tools=acl,attr,bindfs,busybox-static,e2fsprogs,fuse3,gcc,git,iproute2,libc6-dev,libcap2-bin,make,mount,procps
    tools+=,libopenblas0-serial,postgresql,python3-numpy,python3-pip,python3-pytest,python3-venv,redis-server,runc,sqlite3,strace,sudo
    base=$done-$(cksum <<<"$tools" | tr ' ' -).tar
    if [[ ! -f $base ]]; then
        mmdebstrap --quiet --variant=apt --include="$tools" --dpkgopt=path-exclude=/usr/share/{doc,man,locale}/'*' \
            --dpkgopt=path-exclude='/usr/lib/*/lib'{LLVM,z3}'*' --dpkgopt=path-exclude='/usr/lib/postgresql/*/lib/bitcode/*' \
            --customize-hook="chroot \"\$1\" useradd --create-home --shell /bin/bash --groups sudo,users agent" \
            --format=tar bookworm "$base.part"
        mv "$base.part" "$base"
    fi
    (cd "$new" && fakeroot bash "$OLDPWD/scripts/lib/workbench.sh")
    umoci init --layout "$new/oci" && umoci new --image "$new/oci:v1"
    for layer in "$base" "$new"/*.tar; do umoci raw add-layer --image "$new/oci:v1" "$layer"; done
    # shellcheck disable=SC2016 # It is meant to stay as it is.
    umoci config --image "$new/oci:v1" --config.workingdir /srv/work --config.env 'GREETING=hello "all" of $you' \
        --config.env EMPTY= --config.env PATH=/opt/image/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
    rm -r "$new"/*.tar "$new/files" && echo "$recipe" >"$new/recipe"
    rm -rf "$done" && mv "$new" "$done"
}

# Makes all that the tests on Linux guests need, and names it in the environment.
export_test_guests() {
    need_packages attr busybox-static fakeroot gcc libcap2-bin
    need_guest "$target/debug/torpor"
    make_images
    make_workbench
    scripts/probe/build "$target/probe.elf"
    # The lab's host sees only some of this machine's directories.
    cp /bin/busybox "$target/busybox"
    export TORPOR_TEST_KERNEL=$guest_kernel TORPOR_TEST_ROOT=$guest_root TORPOR_TEST_IMAGES=$target/images \
        TORPOR_TEST_BUSYBOX=$target/busybox TORPOR_TEST_PROBE=$target/probe.elf \
        TORPOR_TEST_WORKBENCH=$target/workbench/oci
}
