# shellcheck shell=bash
# The power cuts' job on the emulated host. Port 2 takes shell commands, and the later ones reach the daemon.
# The caller sets $files to this job's own, $vmm, and $file_system and $options for the state directory's disk.
set -eu
: "${files:?}" "${vmm:?}" "${file_system:?}" "${options:?}"

# Debian's initramfs takes most of a boot, so later ones get one that only mounts the root.
make_initramfs() (
    mkdir -p /tmp/small/{dev,proc,sys,root} && cd /tmp/small && cp "$files/busybox" .
    {
        echo '#!/busybox sh'
        modprobe -a --show-depends virtio_pci virtio_blk crc32c_generic ext4 | while read -r verb module _; do
            [[ $verb != insmod || -e ${module##*/} ]] || { cp "$module" . && echo "/busybox insmod /${module##*/}"; }
        done
        echo '/busybox mount -t devtmpfs dev /dev && /busybox mount -t ext4 /dev/vda /root'
        printf '/busybox mount -t %s none /root/%s\n' devtmpfs dev proc proc sysfs sys
        echo 'exec /busybox switch_root /root /sbin/lab-init'
    } >init
    chmod +x init && find . | ./busybox cpio -o -H newc >/job/initrd
)

if [[ ! -e /job/initrd ]]; then
    make_initramfs
    case $file_system in
    ext4) mkfs.ext4 -q -E assume_storage_prezeroed=1 /dev/vdb ;;
    xfs) mkfs.xfs -q /dev/vdb ;;
    esac
fi
modprobe virtio_rng
mkdir /state && mount -t "$file_system" -o "$options" /dev/vdb /state && cd /state
ports=(/dev/vport*)
"$files/torpor" serve --config /job/torpor.toml --state-dir /state/torpor --socket /run/torpor.sock \
    --vmm "$vmm" >>/job/daemon.log 2>&1 &
python3 -IS "$files/relay.py" /run/torpor.sock "${ports[@]:2}" &
until [[ -S /run/torpor.sock && -d torpor ]]; do sleep 0.2; done
cd torpor && bash <>"${ports[1]}" >&0 2>/dev/null
