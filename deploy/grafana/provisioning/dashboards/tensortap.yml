apiVersion: 1
providers:
  - name: tensortap
    folder: tensortap
    type: file
    options:
      path: /etc/grafana/dashboards
