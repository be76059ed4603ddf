#!/bin/sh
# The default config lets uid 19788 call the agent, so it must not belong to someone else.
owner=$(getent passwd 19788 | cut -d : -f 1)
if [ "${owner:-blockagent-csi}" != blockagent-csi ] && [ ! -e /etc/blockagent/config.toml ]; then
    echo "blockagent: the shim's uid, 19788, belongs to $owner, who could then call the agent." >&2
    echo "Give $owner another uid, or first write /etc/blockagent/config.toml with your own allowed_uids." >&2
    exit 1
fi
