#!/bin/busybox sh
# The lab's first process: shows this machine's files under a layer in RAM, then becomes run.sh.
set -eu
. /job

/bin/busybox --install -s /bin
for module in /modules/*; do
    # Some are accelerations for a CPU that this is not.
    insmod "$module" 2>/dev/null || echo "lab: $module did not load"
done
mkdir -p /dev /host /changes /new
mount -t devtmpfs dev /dev
mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000,access=any,noxattr host /host
mount -t tmpfs changes /changes
mkdir /changes/upper /changes/work
mount -t overlay -o lowerdir=/host,upperdir=/changes/upper,workdir=/changes/work root /new

mkdir -p /new/scratch /new/lib/modules /new/tmp/agentenv-0
mount -t ext4 -o noatime,noinit_itable,commit=3600 /dev/vda /new/scratch
mkdir -p /new/scratch/tmp
chmod 1777 /new/scratch /new/scratch/tmp
mount --bind "/host$modules" /new/lib/modules
# The mounts and sockets of the machine's own runtimes are none of the lab's business.
mount -t tmpfs -o mode=0700 runtimes /new/tmp/agentenv-0
mount -t proc proc /new/proc
mount -t sysfs sys /new/sys
mount -t cgroup2 cgroup /new/sys/fs/cgroup
mount -t tmpfs -o mode=0755 run /new/run
mkdir /dev/pts /dev/shm
mount -t devpts -o ptmxmode=0666 devpts /dev/pts
mount -t tmpfs shm /dev/shm
ln -s /proc/self/fd /dev/fd
ln -s fd/0 /dev/stdin
ln -s fd/1 /dev/stdout
ln -s fd/2 /dev/stderr
chmod 666 /dev/fuse /dev/kvm /dev/net/tun
mount --move /dev /new/dev
ip link set lo up
hostname lab
echo 0 >/new/sys/module/kvm/parameters/report_ignored_msrs
# An idle guest must not spin the one emulated CPU.
echo 0 >/new/sys/module/kvm/parameters/halt_poll_ns

# Not a chroot, in which the kernel would refuse to make user namespaces.
mkdir /new/run/lab
cp /run.sh /job /bin/busybox /new/run/lab
exec switch_root /new /run/lab/busybox sh /run/lab/run.sh
