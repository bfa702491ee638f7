# The machines of slurm_network.py. Runs in the cluster's directory, as the head, and is all that
# has capabilities. Each line of its input is a command, which it answers with an empty line.
PATH=$PATH:/usr/sbin:/sbin

# Fixed hardware addresses keep the neighbours' ARP caches right when a node comes back.
bring_up() {
  local name=$1 number=$2
  hostname "$name"
  ip -batch - <<END
link set lo up
link set eth0 address 02:00:00:00:00:$(printf %02x "$number") up
address add 10.0.0.$number/24 dev eth0
END
}

# The first process of a node. The node's other processes end with it.
init() {
  local name=$1 pid=$2
  nsenter --net=/proc/"$head"/ns/net ip -batch - <<END
link add $name type veth peer name eth0 netns /proc/$pid/ns/net
link set $name master eth0 up
END
  bring_up "$name" "${name#n}"
  mount --bind "disks/$name" scratch
  mount -t tmpfs tmpfs disks
  mount -t tmpfs tmpfs /dev/shm
  mount -t proc proc /proc
  echo "$pid" >"$name.init"
  exec setpriv --inh-caps=-all --ambient-caps=-all bash -c 'sleep infinity & wait' # It reaps.
}

boot() {
  setpriv --pdeathsig=KILL unshare --net --uts --ipc --mount --pid --kill-child \
    bash -ec 'read -r pid _ </proc/self/stat; init "$0" "$pid"' "$1" </dev/null >&2 &
  until [[ -s $1.init ]]; do kill -0 $!; sleep 0.02; done
}

halt() {
  local pid
  pid=$(<"$1.init")
  rm "$1.init"
  kill -KILL "$pid"
  while [[ -e /proc/$pid ]]; do sleep 0.02; done
  # The kernel takes its time over a dead namespace, and the next boot needs the name.
  ip link delete "$1" 2>/dev/null || true
}

# Input also ends when the cluster's owner is killed, and then nobody else is left to clean up.
clean_up() {
  set +e
  local file
  for file in n*.init; do [[ -f $file ]] && halt "${file%.init}"; done
  for _ in {1..20}; do # Daemons may still be writing their last.
    chmod -R u+rwX disks
    rm -rf "$PWD" && break
    sleep 0.5
  done
}

export head=$$
export -f bring_up init
trap '' PIPE
mount --bind hosts /etc/hosts
mount --bind nsswitch.conf /etc/nsswitch.conf
ip link add eth0 type bridge
bring_up head 254
echo $$ >head.init
while read -ra command; do
  "${command[@]}" >&2
  echo || break
done
clean_up
