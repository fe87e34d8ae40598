apiVersion: 1
datasources:
  - name: stepwatch Prometheus
    uid: stepwatch-prometheus
    type: prometheus
    access: proxy
    url: http://127.0.0.1:9090
