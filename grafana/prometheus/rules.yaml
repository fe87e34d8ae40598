# The daemon decides the verdict, and these rules report it. last_over_time keeps a short restart from sending it again.
# ../provisioning/alerting/stepwatch.yaml has the same rules for Grafana; a test keeps the two in step.
groups:
  - name: stepwatch
    rules:
      - alert: StepwatchOverfitting
        expr: last_over_time(stepwatch_verdict{state="overfitting"}[15m]) == 1
        for: 0s
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.run }} is overfitting'
          description: >-
            Validation loss is {{ with printf "last_over_time(stepwatch_deciding_loss_nats{instance=%q,run=%q}[15m])"
            $labels.instance $labels.run | query }}{{ . | first | value | printf "%.4f" }}{{ else }}unknown{{ end
            }} at step {{ with printf "last_over_time(stepwatch_evaluated_step{instance=%q,run=%q}[15m])" $labels.instance
            $labels.run | query }}{{ . | first | value | printf "%.0f" }}{{ else }}unknown{{ end }}; its best was
            {{ with printf "last_over_time(stepwatch_best_loss_nats{instance=%q,run=%q}[15m])" $labels.instance
            $labels.run | query }}{{ . | first | value | printf "%.4f" }}{{ else }}unknown{{ end }} at step {{ with
            printf "last_over_time(stepwatch_best_step{instance=%q,run=%q}[15m])" $labels.instance $labels.run |
            query }}{{ . | first | value | printf "%.0f" }}{{ else }}unknown{{ end }}. Training loss has fallen
            since. Stop the run and go back to step {{ with printf "last_over_time(stepwatch_best_step{instance=%q,run=%q}[15m])"
            $labels.instance $labels.run | query }}{{ . | first | value | printf "%.0f" }}{{ else }}unknown{{ end
            }}; `stepwatch status` says where it is kept.
          page: http://{{ $labels.instance }}/#run={{ $labels.run | urlquery }}
      - alert: StepwatchValidationRising
        expr: last_over_time(stepwatch_verdict{state="val_rising"}[15m]) == 1
        for: 0s
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.run }}''s validation loss is rising'
          description: >-
            Validation loss is {{ with printf "last_over_time(stepwatch_deciding_loss_nats{instance=%q,run=%q}[15m])"
            $labels.instance $labels.run | query }}{{ . | first | value | printf "%.4f" }}{{ else }}unknown{{ end
            }} at step {{ with printf "last_over_time(stepwatch_evaluated_step{instance=%q,run=%q}[15m])" $labels.instance
            $labels.run | query }}{{ . | first | value | printf "%.0f" }}{{ else }}unknown{{ end }}; its best was
            {{ with printf "last_over_time(stepwatch_best_loss_nats{instance=%q,run=%q}[15m])" $labels.instance
            $labels.run | query }}{{ . | first | value | printf "%.4f" }}{{ else }}unknown{{ end }} at step {{ with
            printf "last_over_time(stepwatch_best_step{instance=%q,run=%q}[15m])" $labels.instance $labels.run |
            query }}{{ . | first | value | printf "%.0f" }}{{ else }}unknown{{ end }}. Check the learning rate and
            the data. If it does not recover, go back to step {{ with printf "last_over_time(stepwatch_best_step{instance=%q,run=%q}[15m])"
            $labels.instance $labels.run | query }}{{ . | first | value | printf "%.0f" }}{{ else }}unknown{{ end
            }}; `stepwatch status` says where it is kept.
          page: http://{{ $labels.instance }}/#run={{ $labels.run | urlquery }}
      - alert: StepwatchGapWidening
        expr: last_over_time(stepwatch_verdict{state="gap_widening"}[15m]) == 1
        for: 0s
        labels:
          severity: info
        annotations:
          summary: '{{ $labels.run }}''s validation loss has stopped falling'
          description: >-
            Validation loss is {{ with printf "last_over_time(stepwatch_deciding_loss_nats{instance=%q,run=%q}[15m])"
            $labels.instance $labels.run | query }}{{ . | first | value | printf "%.4f" }}{{ else }}unknown{{ end
            }} at step {{ with printf "last_over_time(stepwatch_evaluated_step{instance=%q,run=%q}[15m])" $labels.instance
            $labels.run | query }}{{ . | first | value | printf "%.0f" }}{{ else }}unknown{{ end }}; its best was
            {{ with printf "last_over_time(stepwatch_best_loss_nats{instance=%q,run=%q}[15m])" $labels.instance
            $labels.run | query }}{{ . | first | value | printf "%.4f" }}{{ else }}unknown{{ end }} at step {{ with
            printf "last_over_time(stepwatch_best_step{instance=%q,run=%q}[15m])" $labels.instance $labels.run |
            query }}{{ . | first | value | printf "%.0f" }}{{ else }}unknown{{ end }}. Training loss still falls,
            which is how overfitting starts.
          page: http://{{ $labels.instance }}/#run={{ $labels.run | urlquery }}
      - alert: StepwatchDiverged
        expr: >-
          last_over_time(stepwatch_verdict{state="diverged"}[15m]) == 1 or on (instance, run) min without (split)
          (last_over_time(stepwatch_loss_finite[15m])) == 0
        for: 0s
        labels:
          severity: critical
        annotations:
          summary: '{{ $labels.run }} has diverged'
          description: >-
            Validation loss is {{ with printf "last_over_time(stepwatch_deciding_loss_nats{instance=%q,run=%q}[15m])"
            $labels.instance $labels.run | query }}{{ . | first | value | printf "%.4f" }}{{ else }}unknown{{ end
            }} at step {{ with printf "last_over_time(stepwatch_evaluated_step{instance=%q,run=%q}[15m])" $labels.instance
            $labels.run | query }}{{ . | first | value | printf "%.0f" }}{{ else }}unknown{{ end }}; its best was
            {{ with printf "last_over_time(stepwatch_best_loss_nats{instance=%q,run=%q}[15m])" $labels.instance
            $labels.run | query }}{{ . | first | value | printf "%.4f" }}{{ else }}unknown{{ end }} at step {{ with
            printf "last_over_time(stepwatch_best_step{instance=%q,run=%q}[15m])" $labels.instance $labels.run |
            query }}{{ . | first | value | printf "%.0f" }}{{ else }}unknown{{ end }}. Stop the run, lower the learning
            rate and go back to step {{ with printf "last_over_time(stepwatch_best_step{instance=%q,run=%q}[15m])"
            $labels.instance $labels.run | query }}{{ . | first | value | printf "%.0f" }}{{ else }}unknown{{ end
            }}; `stepwatch status` says where it is kept.
          page: http://{{ $labels.instance }}/#run={{ $labels.run | urlquery }}
      - alert: StepwatchNoNewCheckpoint
        expr: >-
          time() - stepwatch_last_checkpoint_timestamp_seconds > stepwatch_stall_threshold_seconds unless stepwatch_run_finished
          == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.run }} has stopped saving checkpoints'
          description: >-
            Nothing has been saved since step {{ with printf "last_over_time(stepwatch_last_checkpoint_step{instance=%q,run=%q}[15m])"
            $labels.instance $labels.run | query }}{{ . | first | value | printf "%.0f" }}{{ else }}unknown{{ end
            }}, for over {{ with printf "last_over_time(stepwatch_stall_threshold_seconds{instance=%q,run=%q}[15m])"
            $labels.instance $labels.run | query }}{{ . | first | value | printf "%.0f" }}{{ else }}unknown{{ end
            }} seconds. Check that the job is alive. The best so far is step {{ with printf "last_over_time(stepwatch_best_step{instance=%q,run=%q}[15m])"
            $labels.instance $labels.run | query }}{{ . | first | value | printf "%.0f" }}{{ else }}unknown{{ end
            }}.
          page: http://{{ $labels.instance }}/#run={{ $labels.run | urlquery }}
      - alert: StepwatchEvaluationFailing
        expr: stepwatch_evaluation_failure_streak >= 3 or stepwatch_unsupported == 1
        for: 0s
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.run }}''s checkpoints cannot be scored'
          description: >-
            The last {{ with printf "last_over_time(stepwatch_evaluation_failure_streak{instance=%q,run=%q}[15m])"
            $labels.instance $labels.run | query }}{{ . | first | value | printf "%.0f" }}{{ else }}unknown{{ end
            }} attempts failed, so overfitting would go unseen; `stepwatch status` gives the cause. The last step
            scored is {{ with printf "last_over_time(stepwatch_evaluated_step{instance=%q,run=%q}[15m])" $labels.instance
            $labels.run | query }}{{ . | first | value | printf "%.0f" }}{{ else }}unknown{{ end }}, and the best
            so far is step {{ with printf "last_over_time(stepwatch_best_step{instance=%q,run=%q}[15m])" $labels.instance
            $labels.run | query }}{{ . | first | value | printf "%.0f" }}{{ else }}unknown{{ end }}.
          page: http://{{ $labels.instance }}/#run={{ $labels.run | urlquery }}
      - alert: StepwatchFallingBehind
        expr: time() - stepwatch_unscored_since_timestamp_seconds > stepwatch_stall_threshold_seconds
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: stepwatch is falling behind {{ $labels.run }}
          description: >-
            {{ with printf "last_over_time(stepwatch_backlog_checkpoints{instance=%q,run=%q}[15m])" $labels.instance
            $labels.run | query }}{{ . | first | value | printf "%.0f" }}{{ else }}unknown{{ end }} checkpoints
            are waiting; the trainer is at step {{ with printf "last_over_time(stepwatch_last_checkpoint_step{instance=%q,run=%q}[15m])"
            $labels.instance $labels.run | query }}{{ . | first | value | printf "%.0f" }}{{ else }}unknown{{ end
            }} and scoring at step {{ with printf "last_over_time(stepwatch_evaluated_step{instance=%q,run=%q}[15m])"
            $labels.instance $labels.run | query }}{{ . | first | value | printf "%.0f" }}{{ else }}unknown{{ end
            }}. Lower sample_bytes or raise workers. The best so far is step {{ with printf "last_over_time(stepwatch_best_step{instance=%q,run=%q}[15m])"
            $labels.instance $labels.run | query }}{{ . | first | value | printf "%.0f" }}{{ else }}unknown{{ end
            }}.
          page: http://{{ $labels.instance }}/#run={{ $labels.run | urlquery }}
      - alert: StepwatchStuck
        expr: stepwatch_run_stuck == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: stepwatch is stuck on {{ $labels.run }}
          description: >-
            A mount or a download has stopped answering, so nothing new is seen or scored; `stepwatch status` names it.
          page: http://{{ $labels.instance }}/#run={{ $labels.run | urlquery }}
      - alert: StepwatchDown
        expr: up{job="stepwatch"} == 0 or absent(up{job="stepwatch"})
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: stepwatch is down
          description: No run is being watched. Start the daemon again; it scores the checkpoints that are still
            on disk.
