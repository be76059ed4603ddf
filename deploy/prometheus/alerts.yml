# An alert about a volume takes its claim and pod from blockagent_volume_info, for routing.
groups:
  - name: blockagent
    rules:
      # Discards are slow by nature, and a few slow requests are no tail.
      - alert: BlockVolumeSlow
        expr: |
          (
            histogram_quantile(0.99, rate(blockagent_device_io_latency_seconds_bucket{op!="discard"}[5m])) > 0.25
            and increase(blockagent_device_io_latency_seconds_count[5m]) >= 100
          )
          * on (instance, volume_id) group_left (claim_namespace, claim_name, pod_namespace, pod_name)
          blockagent_volume_info
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.volume_id }}: p99 {{ $labels.op }} latency is {{ humanizeDuration $value }}"
          description: Run blockctl top on the node, to see whether it or a neighbour is busy.

      # A request that never ends is in no histogram.
      - alert: BlockVolumeStuck
        expr: |
          (
            min_over_time(blockagent_device_in_flight[2m]) > 0
            and sum without (op) (increase(blockagent_device_operations_total[2m])) == 0
          )
          * on (instance, volume_id) group_left (claim_namespace, claim_name, pod_namespace, pod_name)
          blockagent_volume_info
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.volume_id }}: requests are waiting, and none completes"
          description: Check the node's kernel log and the disk's attachment.

      - alert: BlockVolumeThrottled
        expr: |
          max without (limit) (
            label_replace(rate(aws_ebs_csi_exceeded_iops_seconds_total[5m]), "limit", "iops", "", "")
            or label_replace(rate(aws_ebs_csi_exceeded_tp_seconds_total[5m]), "limit", "bytes", "", "")
          )
          * on (instance, volume_id) group_left (claim_namespace, claim_name, pod_namespace, pod_name)
          blockagent_volume_info > 0.1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.volume_id }}: over its EBS limits {{ humanizePercentage $value }} of the time"
          description: Provision more IOPS or throughput for the volume.

      - alert: BlockInstanceThrottled
        expr: |
          max without (limit, volume_id) (
            label_replace(rate(aws_ebs_csi_ec2_exceeded_iops_seconds_total[5m]), "limit", "iops", "", "")
            or label_replace(rate(aws_ebs_csi_ec2_exceeded_tp_seconds_total[5m]), "limit", "bytes", "", "")
          ) > 0.1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance_id }}: over its EBS limits {{ humanizePercentage $value }} of the time"
          description: Use a larger instance type, or spread the volumes over more nodes.

      - alert: BlockVolumeUnhealthy
        expr: |
          blockagent_volume_problem{severity="error",reason!="writes_failed"}
          * on (instance, volume_id) group_left (claim_namespace, claim_name, pod_namespace, pod_name)
          blockagent_volume_info
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.volume_id }}: {{ $labels.reason }}"
          description: Run blockctl volumes on the node, which gives the cause and the fix.

      # At once, since the problem ends with the pod and the damage does not.
      - alert: BlockVolumeWritesFailed
        expr: |
          blockagent_volume_problem{reason="writes_failed"}
          * on (instance, volume_id) group_left (claim_namespace, claim_name, pod_namespace, pod_name)
          blockagent_volume_info
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.volume_id }}: writes have failed"
          description: Data that was not synced may be wrong or missing. The node's kernel log says why.

      - alert: BlockPoolUnavailable
        expr: blockagent_pool_up == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: 'The pool {{ or $labels.pool "default" }} is unavailable'
          description: Run blockctl pools on the node, which gives the cause and the fix.

      - alert: BlockPoolFilling
        expr: |
          (blockagent_pool_free_bytes - blockagent_pool_reserve_bytes) / blockagent_pool_size_bytes < 0.1
          and blockagent_pool_volumes > 0
          unless ignoring (type, volume_group) blockagent_pool_info{type="lvm"}
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: 'The pool {{ or $labels.pool "default" }} has {{ humanizePercentage $value }} left above its reserve'
          description: Writes to sparse volumes fail once it is full. Grow it, or delete snapshots that are no longer needed.

      - alert: BlockFormatRefused
        expr: increase(blockagent_format_refusals_total[10m]) > 0
        labels:
          severity: warning
        annotations:
          summary: A volume was not mounted, because of what it holds
          description: The pod's events and the agent's log name the volume, and say what was found.

      - alert: BlockNodeGone
        expr: sum without (kind) (blockagent_controller_problems{reason="NodeGone"}) > 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: '{{ $value }} objects wait for the node {{ $labels.node }}, which is gone'
          description: Bring it back under that name, or delete its claims. Those whose StorageClass opts in are deleted after the grace period.

      - alert: BlockControllerNotReady
        expr: blockagent_controller_ready == 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: blockagent-controller cannot watch the cluster
          description: Restores, clones and clean-ups wait for it. Its log gives the cause.

      - alert: BlockObjectsStuck
        expr: blockagent_controller_problems{reason!="NodeGone"} > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: 'A {{ $labels.kind }} has the problem {{ $labels.reason }}'
          description: 'For the cause and the fix, run: kubectl get events -A --field-selector reason={{ $labels.reason }}'
