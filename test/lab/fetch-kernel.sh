#!/bin/sh
# Unpacks Debian's generic kernel into the folder $1, beside an initramfs with BusyBox and the
# modules that the lab boots with. Nothing is installed. With --name, only names the package.
set -eu
PATH=$PATH:/usr/sbin:/sbin

package() {
    apt-cache search --names-only '^linux-image-6\.12\.[0-9]+\+[a-z0-9+.]+-amd64$' |
        cut -d' ' -f1 | sort -V | tail -n 1
}

if [ "$1" = --name ]; then package && exit; fi
if [ -d "$1" ]; then exit; fi

work=$1.partial
rm -rf "$work"
mkdir -p "$work/lab/lib" "$work/initramfs/bin" "$work/initramfs/modules"
if [ -n "${AGENTENV_LAB_KERNEL_DEB:-}" ]; then
    cp "$AGENTENV_LAB_KERNEL_DEB" "$work/kernel.deb"
else
    (cd "$work" && apt-get -qq download "$(package)")
fi
cd "$work"
dpkg-deb -x ./*.deb unpacked
mv unpacked/boot/vmlinuz-* lab/vmlinuz
mv "$(find unpacked -type d -path '*/lib/modules' -prune)" lab/lib/modules
version=$(ls lab/lib/modules)
depmod -b lab "$version"

# Unpacked here, where it is cheap, and numbered in the order in which they load.
number=100
modprobe -d "$PWD/lab" -S "$version" -C /dev/null --show-depends -a \
    virtio_blk 9pnet_virtio 9p overlay crc32c_generic ext4 kvm_amd ublk_drv tun |
    awk '$1 == "insmod" && !seen[$2]++ { print $2 }' |
    while read -r module; do
        number=$((number + 1))
        xz -dcf "$module" >"initramfs/modules/$number-$(basename "$module" .xz)"
    done
cp "$(command -v busybox)" initramfs/bin/busybox
(cd initramfs && find . | busybox cpio -o -H newc -R 0:0) >lab/base.cpio

mv lab "$1"
rm -rf "$work"
