# Runs the job, as PID 1 in BusyBox's shell. The job sets $cwd, and "$@" to the command. Virtio
# ports carry its stdin and stdout (1), its stderr (2) and its exit code (3), and port 4 is its own.
. /run/lab/job
busybox=/run/lab/busybox
cd /run/lab || exit

port() { echo /dev/vport*p"$1"; }
until [ -e "$(port 4)" ]; do $busybox sleep 0.05; done
$busybox ln -s "$(port 4)" /dev/lab-channel

# Through pipes, since a port can be opened only once, which breaks /dev/stdout.
$busybox mkfifo -m 666 out err
exec 3<>"$(port 1)" 4<>"$(port 3)"
$busybox cat <&4 >/dev/null & # the heartbeat: see lab.ts
$busybox cat out >&3 &
out=$!
$busybox cat err >"$(port 2)" &
err=$!

group=/sys/fs/cgroup/job
$busybox mkdir $group
echo +cpu +memory +pids >/sys/fs/cgroup/cgroup.subtree_control
(echo 0 >$group/cgroup.procs && cd "$cwd" && exec $busybox setsid /usr/bin/env -i "$@") <&3 >out 2>err 3>&- 4>&-
code=$?

echo 1 >$group/cgroup.kill
# A process that cannot die would keep the pipes open for ever.
($busybox sleep 30 && echo stuck >&4) &
wait $out $err
$busybox sync
$busybox mount -o remount,ro /scratch
echo $code >&4
wait
