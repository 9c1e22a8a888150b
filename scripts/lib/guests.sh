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
    [[ -d $done ]] && return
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
    umoci config --image "$image" --config.user 1000 --config.workingdir /srv --config.env GREETING=hello
    skopeo --insecure-policy copy --quiet "oci:$image" "docker-archive:$new/docker.tar:small:v1"
    rm -rf "$new"/{bundle,first.tar,second.tar} && mv "$new" "$done"
}

# Makes all that the tests on Linux guests need, and names it in the environment.
export_test_guests() {
    need_packages busybox-static gcc
    need_guest "$target/debug/torpor"
    make_images
    scripts/probe/build "$target/probe.elf"
    # The lab's host sees only some of this machine's directories.
    cp /bin/busybox "$target/busybox"
    export TORPOR_TEST_KERNEL=$guest_kernel TORPOR_TEST_ROOT=$guest_root TORPOR_TEST_IMAGES=$target/images \
        TORPOR_TEST_BUSYBOX=$target/busybox TORPOR_TEST_PROBE=$target/probe.elf
}
