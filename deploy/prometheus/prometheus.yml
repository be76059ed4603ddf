# For a Prometheus on the node itself. For a cluster's, see docs/metrics.md.
rule_files:
  - alerts.yml

scrape_configs:
  - job_name: blockagent
    scrape_interval: 15s
    static_configs:
      - targets: ["127.0.0.1:9788"]
