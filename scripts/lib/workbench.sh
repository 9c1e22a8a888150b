# shellcheck shell=bash
# Writes the upper layers of the tests' container image into the working directory. It runs under fakeroot.
set -euo pipefail
umask 022
mkdir files && cd files

# What a profile, an init and a name lookup can get wrong.
mkdir -p opt/{image,env}/bin etc/profile.d etc/sudoers.d run/app home/profiled srv/work
printf '#!/bin/sh\necho image\n' | tee opt/image/bin/{from-image,python} >/dev/null
printf '#!/bin/sh\necho env\n' >opt/env/bin/python
chmod +x opt/*/bin/*
# shellcheck disable=SC2016 # The guest expands it.
echo 'export PATH=/opt/env/bin:$PATH:/opt/late/bin GREETING=profile; cd /opt' >home/profiled/.profile
echo 'agent ALL=(ALL) NOPASSWD: ALL' >etc/sudoers.d/agent && chmod 440 etc/sudoers.d/agent
echo seed >run/app/seed
echo builder >etc/hostname
printf '127.0.0.1 localhost\n10.9.8.7 database\n' >etc/hosts
ln -s /run/systemd/resolve/stub-resolv.conf etc/resolv.conf
chmod 1777 srv/work

# Files to rename, link and change.
mkdir -p srv/image/{dir{1,2,3,4}/sub,empty,shared,gone,opaque} && cd srv/image
for name in dir{1,2,3,4}/sub/file {a..h} gone/file opaque/old; do echo "$name" >"$name"; done
ln a a-twin && ln b b-twin && ln -s c c-link && ln -s nowhere dangling && mkfifo fifo
for name in $'new\nline' $'latin\xe9' 'spa ce' "$(printf 'long%.0s' {1..60})"; do echo odd >"$name"; done
ln -s "$(printf 'far/%.0s' {1..60})" long-link
cp /bin/busybox capable && cp /bin/busybox setuid
echo secret >secret && chmod 0 secret
chown 3000000:3000001 d && chown -h 1000:1000 c-link && chown 0:100 shared
chmod 2775 shared && chmod 4755 setuid
# The mask of these two capabilities is a newline.
setcap cap_dac_override,cap_fowner+ep capable
setfattr -n user.note -v $'two\nlines' e && setfattr -n user.note -v dir dir4 && setfattr -n trusted.note -v root f
touch -d @0 g && touch -d @1500000000.123456789 h dir4 && touch -d @4000000000 f && touch -d @-1000.5 e
cd ../..
tar --format=posix --xattrs --xattrs-include='*' --numeric-owner --sort=name -cf ../1-files.tar -- *

# Holes, in each of the ways that umoci reads.
mkdir holes
for version in 0.0 0.1 1.0; do
    for offset in {0..40}; do echo "$offset" | dd of="holes/$version" bs=1M seek="$offset" status=none; done
    truncate -s 50M "holes/$version"
    tar --sparse --format=posix --sparse-version="$version" --numeric-owner --no-recursion \
        -cf "../2-holes-$version.tar" holes "holes/$version"
done

# Whiteouts, an attribute from macOS, and a file in a directory that the layer does not list.
touch srv/image/{.wh.gone,opaque/.wh..wh..opq,opaque/new,dir4/late}
tar --format=posix --numeric-owner --pax-option=SCHILY.xattr.com.apple.provenance:=x -cf ../3-whiteouts.tar \
    srv/image/{.wh.gone,opaque/.wh..wh..opq,opaque/new,dir4/late}
