route:
  receiver: you
  group_by: [alertname, run]
  group_wait: 30s
  repeat_interval: 12h

# A run that has diverged needs no word about its validation loss.
inhibit_rules:
  - source_matchers: [alertname="StepwatchDiverged"]
    target_matchers: [alertname=~"StepwatchOverfitting|StepwatchValidationRising"]
    equal: [instance, run]
  # While its mount is stuck, nothing is known of what a trainer saves.
  - source_matchers: [alertname="StepwatchStuck"]
    target_matchers: [alertname=~"StepwatchNoNewCheckpoint|StepwatchFallingBehind"]
    equal: [instance, run]

receivers:
  # Until this has somewhere to send to, alerts show only at http://127.0.0.1:9093.
  - name: you
    # webhook_configs: [{url: "http://127.0.0.1:5001/"}]
