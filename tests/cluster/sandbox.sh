#!/bin/bash
# Prepares new namespaces, and then runs a command in them. sandbox.py starts it.
# Usage: sandbox.sh FOLDER online|offline COMMAND...
set -euo pipefail
folder=$1 mode=$2
shift 2
[ $PPID = 1 ] || { echo "sandbox.sh must run in namespaces of its own" >&2; exit 1; }

# Whatever is written to these folders goes to FOLDER.
redirect_writes() {
    for place in "$@"; do
        layer=$(mktemp -d -p "$folder")
        mkdir "$layer/upper" "$layer/work"
        mount -t overlay -o "lowerdir=$place,upperdir=$layer/upper,workdir=$layer/work" overlay "$place"
    done
}

# The sandbox's own cgroup becomes the root of each hierarchy.
mount_cgroups() {
    hierarchies=$(findmnt --raw --noheadings --types cgroup,cgroup2 --output TARGET,FSTYPE,FS-OPTIONS)
    umount --recursive /sys
    mount -t sysfs -o ro sysfs /sys
    if grep -q '^/sys/fs/cgroup cgroup2' <<< "$hierarchies"; then
        mount -t cgroup2 cgroup2 /sys/fs/cgroup
        # Under cgroup v2, a cgroup whose children have controllers may have no processes itself.
        mkdir /sys/fs/cgroup/init
        for pid in 1 $$; do echo $pid > /sys/fs/cgroup/init/cgroup.procs; done
        return
    fi
    mount -t tmpfs -o mode=755 tmpfs /sys/fs/cgroup
    while read -r place type options; do
        mkdir -p "$place"
        mount -t "$type" -o "$options" "$type" "$place"
    done < <(grep ^/sys/fs/cgroup/ <<< "$hierarchies")
}

# Settings of the whole machine become read-only. A kubelet insists on six values, and finds them
# in plain files.
protect_kernel_settings() {
    for place in /proc/sys/{vm,kernel,fs,net/netfilter}; do
        mount --bind -o ro $place $place
    done
    for setting in vm/{overcommit_memory=1,panic_on_oom=0} kernel/{panic=10,panic_on_oops=1} \
        kernel/keys/{root_maxkeys=1000000,root_maxbytes=25000000}; do
        file=$(mktemp -p /run)
        echo "${setting#*=}" > "$file"
        mount --bind "$file" "/proc/sys/${setting%=*}"
    done
}

if [ "$mode" = online ]; then
    redirect_writes /var /run
else
    [ "$(ip -oneline link show up)" = "" ] || { echo "the network is not a new one" >&2; exit 1; }
    redirect_writes /var /etc
    mount -t tmpfs tmpfs /run
    # Container runtimes mount overlays of their own, which cannot lie on another.
    for place in /var/lib/{containerd,containers,kubelet}; do
        mkdir -p $place
        mount --bind "$(mktemp -d -p "$folder")" $place
    done
    rm -f /etc/hosts /etc/resolv.conf
    hostname node
    echo '127.0.0.1 localhost node' > /etc/hosts
    echo 'nameserver 127.0.0.1' > /etc/resolv.conf
    mount_cgroups
    protect_kernel_settings
    mount --make-rshared /  # among the sandbox's own processes
    ip link set lo up
fi
exec "$@"
