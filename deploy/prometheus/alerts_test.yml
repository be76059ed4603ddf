# promtool test rules alerts_test.yml
# Each test has series that must fire, beside near misses that must not.
rule_files:
  - alerts.yml

tests:
  - name: a slow tail fires, but a fast, an idle or a discarding volume does not
    interval: 1m
    input_series:
      - {series: 'blockagent_device_io_latency_seconds_bucket{volume_id="slow",op="read",le="0.1"}', values: 0+0x20}
      - {series: 'blockagent_device_io_latency_seconds_bucket{volume_id="slow",op="read",le="1.1"}', values: 0+600x20}
      - {series: 'blockagent_device_io_latency_seconds_bucket{volume_id="slow",op="read",le="+Inf"}', values: 0+600x20}
      - {series: 'blockagent_device_io_latency_seconds_count{volume_id="slow",op="read"}', values: 0+600x20}
      - {series: 'blockagent_device_io_latency_seconds_bucket{volume_id="fast",op="read",le="0.1"}', values: 0+599x20}
      - {series: 'blockagent_device_io_latency_seconds_bucket{volume_id="fast",op="read",le="1.1"}', values: 0+600x20}
      - {series: 'blockagent_device_io_latency_seconds_bucket{volume_id="fast",op="read",le="+Inf"}', values: 0+600x20}
      - {series: 'blockagent_device_io_latency_seconds_count{volume_id="fast",op="read"}', values: 0+600x20}
      - {series: 'blockagent_device_io_latency_seconds_bucket{volume_id="idle",op="read",le="0.1"}', values: 0+0x20}
      - {series: 'blockagent_device_io_latency_seconds_bucket{volume_id="idle",op="read",le="1.1"}', values: 0+1x20}
      - {series: 'blockagent_device_io_latency_seconds_bucket{volume_id="idle",op="read",le="+Inf"}', values: 0+1x20}
      - {series: 'blockagent_device_io_latency_seconds_count{volume_id="idle",op="read"}', values: 0+1x20}
      - {series: 'blockagent_device_io_latency_seconds_bucket{volume_id="slow",op="discard",le="0.1"}', values: 0+0x20}
      - {series: 'blockagent_device_io_latency_seconds_bucket{volume_id="slow",op="discard",le="1.1"}', values: 0+600x20}
      - {series: 'blockagent_device_io_latency_seconds_bucket{volume_id="slow",op="discard",le="+Inf"}', values: 0+600x20}
      - {series: 'blockagent_device_io_latency_seconds_count{volume_id="slow",op="discard"}', values: 0+600x20}
      - {series: 'blockagent_volume_info{volume_id="slow",claim_name="db"}', values: 1+0x20}
      - {series: 'blockagent_volume_info{volume_id="fast"}', values: 1+0x20}
      - {series: 'blockagent_volume_info{volume_id="idle"}', values: 1+0x20}
    alert_rule_test:
      - {alertname: BlockVolumeSlow, eval_time: 9m}
      - alertname: BlockVolumeSlow
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, volume_id: slow, op: read, claim_name: db}
            exp_annotations:
              summary: "slow: p99 read latency is 1.09s"
              description: Run blockctl top on the node, to see whether it or a neighbour is busy.

  - name: requests that never end fire, but a busy or an idle volume does not
    interval: 30s
    input_series:
      - {series: 'blockagent_device_in_flight{volume_id="stuck"}', values: 3+0x20}
      - {series: 'blockagent_device_in_flight{volume_id="busy"}', values: 3+0x20}
      - {series: 'blockagent_device_in_flight{volume_id="idle"}', values: 0+0x20}
      - {series: 'blockagent_device_operations_total{volume_id="stuck",op="read"}', values: 9+0x20}
      - {series: 'blockagent_device_operations_total{volume_id="busy",op="read"}', values: 9+0x20}
      - {series: 'blockagent_device_operations_total{volume_id="busy",op="write"}', values: 9+1x20}
      - {series: 'blockagent_device_operations_total{volume_id="idle",op="read"}', values: 9+0x20}
      - {series: 'blockagent_volume_info{volume_id="stuck",pod_name="db-0"}', values: 1+0x20}
      - {series: 'blockagent_volume_info{volume_id="busy"}', values: 1+0x20}
      - {series: 'blockagent_volume_info{volume_id="idle"}', values: 1+0x20}
    alert_rule_test:
      - alertname: BlockVolumeStuck
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, volume_id: stuck, pod_name: db-0}
            exp_annotations:
              summary: "stuck: requests are waiting, and none completes"
              description: Check the node's kernel log and the disk's attachment.

  - name: either EBS limit fires, but a brush with one does not
    interval: 1m
    input_series:
      - {series: 'aws_ebs_csi_exceeded_iops_seconds_total{volume_id="a"}', values: 0+0x20}
      - {series: 'aws_ebs_csi_exceeded_tp_seconds_total{volume_id="a"}', values: 0+30x20}
      - {series: 'aws_ebs_csi_exceeded_iops_seconds_total{volume_id="b"}', values: 0+1x20}
      - {series: 'aws_ebs_csi_ec2_exceeded_iops_seconds_total{instance_id="i-1",volume_id="a"}', values: 0+15x20}
      - {series: 'aws_ebs_csi_ec2_exceeded_iops_seconds_total{instance_id="i-1",volume_id="b"}', values: 0+15x20}
      - {series: 'aws_ebs_csi_ec2_exceeded_tp_seconds_total{instance_id="i-2",volume_id="c"}', values: 0+1x20}
      - {series: 'blockagent_volume_info{volume_id="a"}', values: 1+0x20}
      - {series: 'blockagent_volume_info{volume_id="b"}', values: 1+0x20}
    alert_rule_test:
      - alertname: BlockVolumeThrottled
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, volume_id: a}
            exp_annotations:
              summary: "a: over its EBS limits 50% of the time"
              description: Provision more IOPS or throughput for the volume.
      - alertname: BlockInstanceThrottled
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance_id: i-1}
            exp_annotations:
              summary: "i-1: over its EBS limits 25% of the time"
              description: Use a larger instance type, or spread the volumes over more nodes.

  - name: an error fires, but a warning does not
    interval: 1m
    input_series:
      - {series: 'blockagent_volume_problem{volume_id="a",reason="disk_gone",severity="error"}', values: 1+0x5}
      - {series: 'blockagent_volume_problem{volume_id="a",reason="pool_nearly_full",severity="warning"}', values: 1+0x5}
      - {series: 'blockagent_volume_info{volume_id="a"}', values: 1+0x5}
    alert_rule_test:
      - alertname: BlockVolumeUnhealthy
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, volume_id: a, reason: disk_gone}
            exp_annotations:
              summary: "a: disk_gone"
              description: Run blockctl volumes on the node, which gives the cause and the fix.

  - name: failed writes fire at once and only once, and another problem does not
    interval: 1m
    input_series:
      - {series: 'blockagent_volume_problem{volume_id="a",reason="writes_failed",severity="error"}', values: 1+0x10}
      - {series: 'blockagent_volume_problem{volume_id="b",reason="filesystem_errors",severity="warning"}', values: 1+0x10}
      - {series: 'blockagent_volume_info{volume_id="a",claim_name="db"}', values: 1+0x10}
      - {series: 'blockagent_volume_info{volume_id="b"}', values: 1+0x10}
    alert_rule_test:
      - alertname: BlockVolumeWritesFailed
        eval_time: 0m
        exp_alerts:
          - exp_labels: {severity: critical, volume_id: a, reason: writes_failed, claim_name: db}
            exp_annotations:
              summary: "a: writes have failed"
              description: Data that was not synced may be wrong or missing. The node's kernel log says why.
      - {alertname: BlockVolumeUnhealthy, eval_time: 5m}

  - name: a pool that stays away fires, but one that is back at once does not
    interval: 1m
    input_series:
      - {series: 'blockagent_pool_up{instance="gone"}', values: 1 0+0x10}
      - {series: 'blockagent_pool_up{instance="back",pool="p"}', values: 1 0 1+0x9}
    alert_rule_test:
      - alertname: BlockPoolUnavailable
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, instance: gone}
            exp_annotations:
              summary: The pool default is unavailable
              description: Run blockctl pools on the node, which gives the cause and the fix.

  - name: a nearly full pool fires, but a roomy or an unused one does not, nor one of logical volumes
    interval: 1m
    input_series:
      - {series: 'blockagent_pool_size_bytes{instance="full",pool="p"}', values: 100+0x10}
      - {series: 'blockagent_pool_reserve_bytes{instance="full",pool="p"}', values: 5+0x10}
      - {series: 'blockagent_pool_free_bytes{instance="full",pool="p"}', values: 13+0x10}
      - {series: 'blockagent_pool_volumes{instance="full",pool="p"}', values: 1+0x10}
      - {series: 'blockagent_pool_size_bytes{instance="roomy",pool="p"}', values: 100+0x10}
      - {series: 'blockagent_pool_reserve_bytes{instance="roomy",pool="p"}', values: 5+0x10}
      - {series: 'blockagent_pool_free_bytes{instance="roomy",pool="p"}', values: 20+0x10}
      - {series: 'blockagent_pool_volumes{instance="roomy",pool="p"}', values: 1+0x10}
      - {series: 'blockagent_pool_size_bytes{instance="unused",pool="p"}', values: 100+0x10}
      - {series: 'blockagent_pool_reserve_bytes{instance="unused",pool="p"}', values: 5+0x10}
      - {series: 'blockagent_pool_free_bytes{instance="unused",pool="p"}', values: 13+0x10}
      - {series: 'blockagent_pool_volumes{instance="unused",pool="p"}', values: 0+0x10}
      - {series: 'blockagent_pool_size_bytes{instance="full",pool="fast"}', values: 100+0x10}
      - {series: 'blockagent_pool_reserve_bytes{instance="full",pool="fast"}', values: 0+0x10}
      - {series: 'blockagent_pool_free_bytes{instance="full",pool="fast"}', values: 0+0x10}
      - {series: 'blockagent_pool_volumes{instance="full",pool="fast"}', values: 1+0x10}
      - {series: 'blockagent_pool_info{instance="full",pool="fast",type="lvm",volume_group="vg0"}', values: 1+0x10}
    alert_rule_test:
      - alertname: BlockPoolFilling
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, instance: full, pool: p}
            exp_annotations:
              summary: The pool p has 8% left above its reserve
              description: Writes to sparse volumes fail once it is full. Grow it, or delete snapshots that are no longer needed.

  - name: a refusal fires at once, and ends by itself
    interval: 1m
    input_series:
      - {series: blockagent_format_refusals_total, values: 0 0 0 1+0x20}
    alert_rule_test:
      - {alertname: BlockFormatRefused, eval_time: 2m}
      - alertname: BlockFormatRefused
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: A volume was not mounted, because of what it holds
              description: The pod's events and the agent's log name the volume, and say what was found.
      - {alertname: BlockFormatRefused, eval_time: 15m}

  - name: a lost node is one alert, and each other problem is its own
    interval: 1m
    input_series:
      - {series: 'blockagent_controller_problems{reason="NodeGone",kind="Pod",node="a"}', values: 1+0x20}
      - {series: 'blockagent_controller_problems{reason="NodeGone",kind="PersistentVolume",node="a"}', values: 2+0x20}
      - {series: 'blockagent_controller_problems{reason="VolumesOnDifferentNodes",kind="Pod"}', values: 1+0x20}
    alert_rule_test:
      - {alertname: BlockNodeGone, eval_time: 4m}
      - alertname: BlockNodeGone
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, reason: NodeGone, node: a}
            exp_annotations:
              summary: 3 objects wait for the node a, which is gone
              description: Bring it back under that name, or delete its claims. Those whose StorageClass opts in are deleted after the grace period.
      - {alertname: BlockObjectsStuck, eval_time: 14m}
      - alertname: BlockObjectsStuck
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, reason: VolumesOnDifferentNodes, kind: Pod}
            exp_annotations:
              summary: A Pod has the problem VolumesOnDifferentNodes
              description: 'For the cause and the fix, run: kubectl get events -A --field-selector reason=VolumesOnDifferentNodes'

  - name: a controller that cannot watch the cluster
    interval: 1m
    input_series:
      - {series: blockagent_controller_ready, values: 0+0x12 1}
    alert_rule_test:
      - {alertname: BlockControllerNotReady, eval_time: 9m}
      - alertname: BlockControllerNotReady
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: blockagent-controller cannot watch the cluster
              description: Restores, clones and clean-ups wait for it. Its log gives the cause.
      - {alertname: BlockControllerNotReady, eval_time: 13m}
