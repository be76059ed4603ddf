#!/bin/bash
# Usage: take_turns.sh TURNS 'FIO COMMAND' DEVICE...
#
# Runs a fio on each device, one at a time, in turns of 50 ms. A new fio for each turn would take
# too long to start, so each is stopped and continued. Prints a line of IOPS for each turn.
set -eu
turns=$1 fio=$2
shift 2

# The builtin read can sleep without starting a program.
exec {silent}<> <(:)
pause() { read -r -t "$1" -u "$silent" || :; }

# Sets `blocks` to the 4 KiB blocks that a process has read and written.
count_blocks() {
    local counters
    mapfile -t counters <"/proc/$1/io"
    blocks=$(((${counters[4]#read_bytes: } + ${counters[5]#write_bytes: }) / 4096))
}

# Sets `rate` to the process's IOPS.
take_turn() {
    count_blocks "$1"
    local before=$blocks start=${EPOCHREALTIME/./} end
    kill -CONT "$1"
    pause 0.05
    kill -STOP "$1"
    end=${EPOCHREALTIME/./}
    # The requests under way complete before the next turn.
    pause 0.005
    count_blocks "$1"
    rate=$(((blocks - before) * 1000000 / (end - start)))
}

pids=()
trap 'kill -KILL "${pids[@]}"; wait' EXIT
for device; do
    $fio --filename="$device" >/dev/null &
    pids+=($!)
    # The first turns warm up.
    blocks=0
    while ((blocks < 2000)); do take_turn $!; done
done

# From here on, this shell has the processor as soon as a turn ends.
chrt --fifo --pid 1 $$
for ((turn = 0; turn < turns; turn++)); do
    rates=()
    for ((nth = 0; nth < $#; nth++)); do
        # Every other turn goes backwards, so that no device always follows the same one.
        index=$((turn % 2 ? $# - 1 - nth : nth))
        take_turn "${pids[index]}"
        rates[index]=$rate
    done
    echo "${rates[@]}"
done
