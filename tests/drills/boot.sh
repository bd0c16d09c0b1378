#!/bin/sh
# Boot systemd over a throw-away overlay of TREE, with a read-only view of SHARED at /mnt.
# container.py runs this as process 1 of new PID, mount, network, IPC, UTS and cgroup namespaces.
set -eu
tree=$1 shared=$2 work=$3
root=$work/root

mount -t tmpfs tmpfs "$work"
mkdir "$work/upper" "$work/work" "$root"
mount -t overlay overlay -o "lowerdir=$tree,upperdir=$work/upper,workdir=$work/work" "$root"
mount --bind -o ro "$shared" "$root/mnt"

# Read-only, so that systemd changes none of the host kernel's settings.
mount -t proc proc "$root/proc"
mount --bind -o ro "$root/proc/sys" "$root/proc/sys"
mount -t sysfs -o ro sysfs "$root/sys"

mount -t tmpfs -o mode=755 tmpfs "$root/dev"
for device in null zero full random urandom tty; do cp -a "/dev/$device" "$root/dev/"; done
mkdir "$root/dev/pts"
mount -t devpts -o newinstance,ptmxmode=666 devpts "$root/dev/pts"
ln -s pts/ptmx "$root/dev/ptmx"
ln -s /dev/null "$root/etc/systemd/system/console-getty.service"

if [ -e /sys/fs/cgroup/cgroup.controllers ]; then
    mount -t cgroup2 cgroup2 "$root/sys/fs/cgroup"
else
    mount -t tmpfs -o mode=755 tmpfs "$root/sys/fs/cgroup"
    (cd "$root/sys/fs/cgroup" && mkdir unified systemd memory)
    mount -t cgroup2 cgroup2 "$root/sys/fs/cgroup/unified"
    mount -t cgroup -o none,name=systemd cgroup "$root/sys/fs/cgroup/systemd"
    mount -t cgroup -o memory cgroup "$root/sys/fs/cgroup/memory"
    mount -o remount,ro "$root/sys/fs/cgroup"
fi

cd "$root"
pivot_root . media
umount --lazy /media
exec env -i container=fl5g-drill setpriv --bounding-set -sys_time,-sys_module,-sys_rawio,-wake_alarm \
    /lib/systemd/systemd --unit=multi-user.target
