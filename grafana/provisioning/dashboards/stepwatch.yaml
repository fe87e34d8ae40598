apiVersion: 1
providers:
  - name: stepwatch
    type: file
    folder: stepwatch
    options:
      path: /etc/grafana/dashboards/stepwatch
