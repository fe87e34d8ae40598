global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [rules.yaml]

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["127.0.0.1:9093"]

scrape_configs:
  # The rules and the dashboard rely on this job name.
  - job_name: stepwatch
    static_configs:
      - targets: ["127.0.0.1:8417"]
