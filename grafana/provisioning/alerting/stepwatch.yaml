# The rules of ../../prometheus/rules.yaml for Grafana. Send notifications from one set, or hear everything twice.
# A counts the matches, since a match whose value is 0 would not fire. The queries after C only give the annotations
# their numbers, with -1 for one that is unknown: an empty query would silence the whole rule.
apiVersion: 1
groups:
  - name: stepwatch
    folder: stepwatch
    interval: 30s
    rules:
      - uid: stepwatch-overfitting
        title: StepwatchOverfitting
        condition: C
        for: 0s
        noDataState: OK
        execErrState: Error
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.run }} is overfitting'
          description: >-
            Validation loss is {{ if eq $values.V.Value -1.0 }}unknown{{ else }}{{ printf "%.4f" $values.V.Value
            }}{{ end }} at step {{ if eq $values.S.Value -1.0 }}unknown{{ else }}{{ printf "%.0f" $values.S.Value
            }}{{ end }}; its best was {{ if eq $values.L.Value -1.0 }}unknown{{ else }}{{ printf "%.4f" $values.L.Value
            }}{{ end }} at step {{ if eq $values.B.Value -1.0 }}unknown{{ else }}{{ printf "%.0f" $values.B.Value
            }}{{ end }}. Training loss has fallen since. Stop the run and go back to step {{ if eq $values.B.Value
            -1.0 }}unknown{{ else }}{{ printf "%.0f" $values.B.Value }}{{ end }};
            `stepwatch status` says where it is kept.
          page: http://{{ $labels.instance }}/#run={{ $labels.run | urlquery }}
        data:
          - refId: A
            datasourceUid: stepwatch-prometheus
            relativeTimeRange:
              from: 900
              to: 0
            model:
              refId: A
              instant: true
              expr: count without () (last_over_time(stepwatch_verdict{state="overfitting"}[15m]) == 1)
          - refId: C
            datasourceUid: __expr__
            model:
              refId: C
              type: threshold
              expression: A
              conditions:
                - evaluator:
                    type: gt
                    params:
                      - 0
          - refId: V
            datasourceUid: stepwatch-prometheus
            relativeTimeRange:
              from: 900
              to: 0
            model:
              refId: V
              instant: true
              expr: >-
                max by (instance, run) (last_over_time(stepwatch_deciding_loss_nats[15m])) or max by (instance,
                run) (last_over_time(stepwatch_run_finished[15m])) * 0 - 1
          - refId: S
            datasourceUid: stepwatch-prometheus
            relativeTimeRange:
              from: 900
              to: 0
            model:
              refId: S
              instant: true
              expr: >-
                max by (instance, run) (last_over_time(stepwatch_evaluated_step[15m])) or max by (instance, run)
                (last_over_time(stepwatch_run_finished[15m])) * 0 - 1
          - refId: L
            datasourceUid: stepwatch-prometheus
            relativeTimeRange:
              from: 900
              to: 0
            model:
              refId: L
              instant: true
              expr: >-
                max by (instance, run) (last_over_time(stepwatch_best_loss_nats[15m])) or max by (instance, run)
                (last_over_time(stepwatch_run_finished[15m])) * 0 - 1
          - refId: B
            datasourceUid: stepwatch-prometheus
            relativeTimeRange:
              from: 900
              to: 0
            model:
              refId: B
              instant: true
              expr: >-
                max by (instance, run) (last_over_time(stepwatch_best_step[15m])) or max by (instance, run) (last_over_time(stepwatch_run_finished[15m]))
                * 0 - 1
      - uid: stepwatch-validation-rising
        title: StepwatchValidationRising
        condition: C
        for: 0s
        noDataState: OK
        execErrState: Error
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.run }}''s validation loss is rising'
          description: >-
            Validation loss is {{ if eq $values.V.Value -1.0 }}unknown{{ else }}{{ printf "%.4f" $values.V.Value
            }}{{ end }} at step {{ if eq $values.S.Value -1.0 }}unknown{{ else }}{{ printf "%.0f" $values.S.Value
            }}{{ end }}; its best was {{ if eq $values.L.Value -1.0 }}unknown{{ else }}{{ printf "%.4f" $values.L.Value
            }}{{ end }} at step {{ if eq $values.B.Value -1.0 }}unknown{{ else }}{{ printf "%.0f" $values.B.Value
            }}{{ end }}. Check the learning rate and the data. If it does not recover, go back to step {{ if eq
            $values.B.Value -1.0 }}unknown{{ else }}{{ printf "%.0f" $values.B.Value }}{{ end }};
            `stepwatch status` says where it is kept.
          page: http://{{ $labels.instance }}/#run={{ $labels.run | urlquery }}
        data:
          - refId: A
            datasourceUid: stepwatch-prometheus
            relativeTimeRange:
              from: 900
              to: 0
            model:
              refId: A
              instant: true
              expr: count without () (last_over_time(stepwatch_verdict{state="val_rising"}[15m]) == 1)
          - refId: C
            datasourceUid: __expr__
            model:
              refId: C
              type: threshold
              expression: A
              conditions:
                - evaluator:
                    type: gt
                    params:
                      - 0
          - refId: V
            datasourceUid: stepwatch-prometheus
            relativeTimeRange:
              from: 900
              to: 0
            model:
              refId: V
              instant: true
              expr: >-
                max by (instance, run) (last_over_time(stepwatch_deciding_loss_nats[15m])) or max by (instance,
                run) (last_over_time(stepwatch_run_finished[15m])) * 0 - 1
          - refId: S
            datasourceUid: stepwatch-prometheus
            relativeTimeRange:
              from: 900
              to: 0
            model:
              refId: S
              instant: true
              expr: >-
                max by (instance, run) (last_over_time(stepwatch_evaluated_step[15m])) or max by (instance, run)
                (last_over_time(stepwatch_run_finished[15m])) * 0 - 1
          - refId: L
            datasourceUid: stepwatch-prometheus
            relativeTimeRange:
              from: 900
              to: 0
            model:
              refId: L
              instant: true
              expr: >-
                max by (instance, run) (last_over_time(stepwatch_best_loss_nats[15m])) or max by (instance, run)
                (last_over_time(stepwatch_run_finished[15m])) * 0 - 1
          - refId: B
            datasourceUid: stepwatch-prometheus
            relativeTimeRange:
              from: 900
              to: 0
            model:
              refId: B
              instant: true
              expr: >-
                max by (instance, run) (last_over_time(stepwatch_best_step[15m])) or max by (instance, run) (last_over_time(stepwatch_run_finished[15m]))
                * 0 - 1
      - uid: stepwatch-gap-widening
        title: StepwatchGapWidening
        condition: C
        for: 0s
        noDataState: OK
        execErrState: Error
        labels:
          severity: info
        annotations:
          summary: '{{ $labels.run }}''s validation loss has stopped falling'
          description: >-
            Validation loss is {{ if eq $values.V.Value -1.0 }}unknown{{ else }}{{ printf "%.4f" $values.V.Value
            }}{{ end }} at step {{ if eq $values.S.Value -1.0 }}unknown{{ else }}{{ printf "%.0f" $values.S.Value
            }}{{ end }}; its best was {{ if eq $values.L.Value -1.0 }}unknown{{ else }}{{ printf "%.4f" $values.L.Value
            }}{{ end }} at step {{ if eq $values.B.Value -1.0 }}unknown{{ else }}{{ printf "%.0f" $values.B.Value
            }}{{ end }}. Training loss still falls, which is how overfitting starts.
          page: http://{{ $labels.instance }}/#run={{ $labels.run | urlquery }}
        data:
          - refId: A
            datasourceUid: stepwatch-prometheus
            relativeTimeRange:
              from: 900
              to: 0
            model:
              refId: A
              instant: true
              expr: count without () (last_over_time(stepwatch_verdict{state="gap_widening"}[15m]) == 1)
          - refId: C
            datasourceUid: __expr__
            model:
              refId: C
              type: threshold
              expression: A
              conditions:
                - evaluator:
                    type: gt
                    params:
                      - 0
          - refId: V
            datasourceUid: stepwatch-prometheus
            relativeTimeRange:
              from: 900
              to: 0
            model:
              refId: V
              instant: true
              expr: >-
                max by (instance, run) (last_over_time(stepwatch_deciding_loss_nats[15m])) or max by (instance,
                run) (last_over_time(stepwatch_run_finished[15m])) * 0 - 1
          - refId: S
            datasourceUid: stepwatch-prometheus
            relativeTimeRange:
              from: 900
              to: 0
            model:
              refId: S
              instant: true
              expr: >-
                max by (instance, run) (last_over_time(stepwatch_evaluated_step[15m])) or max by (instance, run)
                (last_over_time(stepwatch_run_finished[15m])) * 0 - 1
          - refId: L
            datasourceUid: stepwatch-prometheus
            relativeTimeRange:
              from: 900
              to: 0
            model:
              refId: L
              instant: true
              expr: >-
                max by (instance, run) (last_over_time(stepwatch_best_loss_nats[15m])) or max by (instance, run)
                (last_over_time(stepwatch_run_finished[15m])) * 0 - 1
          - refId: B
            datasourceUid: stepwatch-prometheus
            relativeTimeRange:
              from: 900
              to: 0
            model:
              refId: B
              instant: true
              expr: >-
                max by (instance, run) (last_over_time(stepwatch_best_step[15m])) or max by (instance, run) (last_over_time(stepwatch_run_finished[15m]))
                * 0 - 1
      - uid: stepwatch-diverged
        title: StepwatchDiverged
        condition: C
        for: 0s
        noDataState: OK
        execErrState: Error
        labels:
          severity: critical
        annotations:
          summary: '{{ $labels.run }} has diverged'
          description: >-
            Validation loss is {{ if eq $values.V.Value -1.0 }}unknown{{ else }}{{ printf "%.4f" $values.V.Value
            }}{{ end }} at step {{ if eq $values.S.Value -1.0 }}unknown{{ else }}{{ printf "%.0f" $values.S.Value
            }}{{ end }}; its best was {{ if eq $values.L.Value -1.0 }}unknown{{ else }}{{ printf "%.4f" $values.L.Value
            }}{{ end }} at step {{ if eq $values.B.Value -1.0 }}unknown{{ else }}{{ printf "%.0f" $values.B.Value
            }}{{ end }}. Stop the run, lower the learning rate and go back to step {{ if eq $values.B.Value -1.0
            }}unknown{{ else }}{{ printf "%.0f" $values.B.Value }}{{ end }};
            `stepwatch status` says where it is kept.
          page: http://{{ $labels.instance }}/#run={{ $labels.run | urlquery }}
        data:
          - refId: A
            datasourceUid: stepwatch-prometheus
            relativeTimeRange:
              from: 900
              to: 0
            model:
              refId: A
              instant: true
              expr: >-
                count without () (last_over_time(stepwatch_verdict{state="diverged"}[15m]) == 1 or on (instance,
                run) min without (split) (last_over_time(stepwatch_loss_finite[15m])) == 0)
          - refId: C
            datasourceUid: __expr__
            model:
              refId: C
              type: threshold
              expression: A
              conditions:
                - evaluator:
                    type: gt
                    params:
                      - 0
          - refId: V
            datasourceUid: stepwatch-prometheus
            relativeTimeRange:
              from: 900
              to: 0
            model:
              refId: V
              instant: true
              expr: >-
                max by (instance, run) (last_over_time(stepwatch_deciding_loss_nats[15m])) or max by (instance,
                run) (last_over_time(stepwatch_run_finished[15m])) * 0 - 1
          - refId: S
            datasourceUid: stepwatch-prometheus
            relativeTimeRange:
              from: 900
              to: 0
            model:
              refId: S
              instant: true
              expr: >-
                max by (instance, run) (last_over_time(stepwatch_evaluated_step[15m])) or max by (instance, run)
                (last_over_time(stepwatch_run_finished[15m])) * 0 - 1
          - refId: L
            datasourceUid: stepwatch-prometheus
            relativeTimeRange:
              from: 900
              to: 0
            model:
              refId: L
              instant: true
              expr: >-
                max by (instance, run) (last_over_time(stepwatch_best_loss_nats[15m])) or max by (instance, run)
                (last_over_time(stepwatch_run_finished[15m])) * 0 - 1
          - refId: B
            datasourceUid: stepwatch-prometheus
            relativeTimeRange:
              from: 900
              to: 0
            model:
              refId: B
              instant: true
              expr: >-
                max by (instance, run) (last_over_time(stepwatch_best_step[15m])) or max by (instance, run) (last_over_time(stepwatch_run_finished[15m]))
                * 0 - 1
      - uid: stepwatch-no-new-checkpoint
        title: StepwatchNoNewCheckpoint
        condition: C
        for: 5m
        noDataState: OK
        execErrState: Error
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.run }} has stopped saving checkpoints'
          description: >-
            Nothing has been saved since step {{ if eq $values.K.Value -1.0 }}unknown{{ else }}{{ printf "%.0f"
            $values.K.Value }}{{ end }}, for over {{ if eq $values.T.Value -1.0 }}unknown{{ else }}{{ printf "%.0f"
            $values.T.Value }}{{ end }} seconds. Check that the job is alive. The best so far is step {{ if eq $values.B.Value
            -1.0 }}unknown{{ else }}{{ printf "%.0f" $values.B.Value }}{{ end }}.
          page: http://{{ $labels.instance }}/#run={{ $labels.run | urlquery }}
        data:
          - refId: A
            datasourceUid: stepwatch-prometheus
            relativeTimeRange:
              from: 900
              to: 0
            model:
              refId: A
              instant: true
              expr: >-
                count without () (time() - stepwatch_last_checkpoint_timestamp_seconds > stepwatch_stall_threshold_seconds
                unless stepwatch_run_finished == 1)
          - refId: C
            datasourceUid: __expr__
            model:
              refId: C
              type: threshold
              expression: A
              conditions:
                - evaluator:
                    type: gt
                    params:
                      - 0
          - refId: K
            datasourceUid: stepwatch-prometheus
            relativeTimeRange:
              from: 900
              to: 0
            model:
              refId: K
              instant: true
              expr: >-
                max by (instance, run) (last_over_time(stepwatch_last_checkpoint_step[15m])) or max by (instance,
                run) (last_over_time(stepwatch_run_finished[15m])) * 0 - 1
          - refId: T
            datasourceUid: stepwatch-prometheus
            relativeTimeRange:
              from: 900
              to: 0
            model:
              refId: T
              instant: true
              expr: >-
                max by (instance, run) (last_over_time(stepwatch_stall_threshold_seconds[15m])) or max by (instance,
                run) (last_over_time(stepwatch_run_finished[15m])) * 0 - 1
          - refId: B
            datasourceUid: stepwatch-prometheus
            relativeTimeRange:
              from: 900
              to: 0
            model:
              refId: B
              instant: true
              expr: >-
                max by (instance, run) (last_over_time(stepwatch_best_step[15m])) or max by (instance, run) (last_over_time(stepwatch_run_finished[15m]))
                * 0 - 1
      - uid: stepwatch-evaluation-failing
        title: StepwatchEvaluationFailing
        condition: C
        for: 0s
        noDataState: OK
        execErrState: Error
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.run }}''s checkpoints cannot be scored'
          description: >-
            The last {{ if eq $values.F.Value -1.0 }}unknown{{ else }}{{ printf "%.0f" $values.F.Value }}{{ end
            }} attempts failed, so overfitting would go unseen; `stepwatch status` gives the cause. The last step
            scored is {{ if eq $values.S.Value -1.0 }}unknown{{ else }}{{ printf "%.0f" $values.S.Value }}{{ end
            }}, and the best so far is step {{ if eq $values.B.Value -1.0 }}unknown{{ else }}{{ printf "%.0f" $values.B.Value
            }}{{ end }}.
          page: http://{{ $labels.instance }}/#run={{ $labels.run | urlquery }}
        data:
          - refId: A
            datasourceUid: stepwatch-prometheus
            relativeTimeRange:
              from: 900
              to: 0
            model:
              refId: A
              instant: true
              expr: count without () (stepwatch_evaluation_failure_streak >= 3 or stepwatch_unsupported == 1)
          - refId: C
            datasourceUid: __expr__
            model:
              refId: C
              type: threshold
              expression: A
              conditions:
                - evaluator:
                    type: gt
                    params:
                      - 0
          - refId: F
            datasourceUid: stepwatch-prometheus
            relativeTimeRange:
              from: 900
              to: 0
            model:
              refId: F
              instant: true
              expr: >-
                max by (instance, run) (last_over_time(stepwatch_evaluation_failure_streak[15m])) or max by (instance,
                run) (last_over_time(stepwatch_run_finished[15m])) * 0 - 1
          - refId: S
            datasourceUid: stepwatch-prometheus
            relativeTimeRange:
              from: 900
              to: 0
            model:
              refId: S
              instant: true
              expr: >-
                max by (instance, run) (last_over_time(stepwatch_evaluated_step[15m])) or max by (instance, run)
                (last_over_time(stepwatch_run_finished[15m])) * 0 - 1
          - refId: B
            datasourceUid: stepwatch-prometheus
            relativeTimeRange:
              from: 900
              to: 0
            model:
              refId: B
              instant: true
              expr: >-
                max by (instance, run) (last_over_time(stepwatch_best_step[15m])) or max by (instance, run) (last_over_time(stepwatch_run_finished[15m]))
                * 0 - 1
      - uid: stepwatch-falling-behind
        title: StepwatchFallingBehind
        condition: C
        for: 5m
        noDataState: OK
        execErrState: Error
        labels:
          severity: warning
        annotations:
          summary: stepwatch is falling behind {{ $labels.run }}
          description: >-
            {{ if eq $values.N.Value -1.0 }}unknown{{ else }}{{ printf "%.0f" $values.N.Value }}{{ end }} checkpoints
            are waiting; the trainer is at step {{ if eq $values.K.Value -1.0 }}unknown{{ else }}{{ printf "%.0f"
            $values.K.Value }}{{ end }} and scoring at step {{ if eq $values.S.Value -1.0 }}unknown{{ else }}{{
            printf "%.0f" $values.S.Value }}{{ end }}. Lower sample_bytes or raise workers. The best so far is step
            {{ if eq $values.B.Value -1.0 }}unknown{{ else }}{{ printf "%.0f" $values.B.Value }}{{ end }}.
          page: http://{{ $labels.instance }}/#run={{ $labels.run | urlquery }}
        data:
          - refId: A
            datasourceUid: stepwatch-prometheus
            relativeTimeRange:
              from: 900
              to: 0
            model:
              refId: A
              instant: true
              expr: count without () (time() - stepwatch_unscored_since_timestamp_seconds > stepwatch_stall_threshold_seconds)
          - refId: C
            datasourceUid: __expr__
            model:
              refId: C
              type: threshold
              expression: A
              conditions:
                - evaluator:
                    type: gt
                    params:
                      - 0
          - refId: N
            datasourceUid: stepwatch-prometheus
            relativeTimeRange:
              from: 900
              to: 0
            model:
              refId: N
              instant: true
              expr: >-
                max by (instance, run) (last_over_time(stepwatch_backlog_checkpoints[15m])) or max by (instance,
                run) (last_over_time(stepwatch_run_finished[15m])) * 0 - 1
          - refId: K
            datasourceUid: stepwatch-prometheus
            relativeTimeRange:
              from: 900
              to: 0
            model:
              refId: K
              instant: true
              expr: >-
                max by (instance, run) (last_over_time(stepwatch_last_checkpoint_step[15m])) or max by (instance,
                run) (last_over_time(stepwatch_run_finished[15m])) * 0 - 1
          - refId: S
            datasourceUid: stepwatch-prometheus
            relativeTimeRange:
              from: 900
              to: 0
            model:
              refId: S
              instant: true
              expr: >-
                max by (instance, run) (last_over_time(stepwatch_evaluated_step[15m])) or max by (instance, run)
                (last_over_time(stepwatch_run_finished[15m])) * 0 - 1
          - refId: B
            datasourceUid: stepwatch-prometheus
            relativeTimeRange:
              from: 900
              to: 0
            model:
              refId: B
              instant: true
              expr: >-
                max by (instance, run) (last_over_time(stepwatch_best_step[15m])) or max by (instance, run) (last_over_time(stepwatch_run_finished[15m]))
                * 0 - 1
      - uid: stepwatch-stuck
        title: StepwatchStuck
        condition: C
        for: 5m
        noDataState: OK
        execErrState: Error
        labels:
          severity: warning
        annotations:
          summary: stepwatch is stuck on {{ $labels.run }}
          description: >-
            A mount or a download has stopped answering, so nothing new is seen or scored; `stepwatch status` names it.
          page: http://{{ $labels.instance }}/#run={{ $labels.run | urlquery }}
        data:
          - refId: A
            datasourceUid: stepwatch-prometheus
            relativeTimeRange:
              from: 900
              to: 0
            model:
              refId: A
              instant: true
              expr: count without () (stepwatch_run_stuck == 1)
          - refId: C
            datasourceUid: __expr__
            model:
              refId: C
              type: threshold
              expression: A
              conditions:
                - evaluator:
                    type: gt
                    params:
                      - 0
      - uid: stepwatch-down
        title: StepwatchDown
        condition: C
        for: 5m
        noDataState: OK
        execErrState: Error
        labels:
          severity: critical
        annotations:
          summary: stepwatch is down
          description: No run is being watched. Start the daemon again; it scores the checkpoints that are still
            on disk.
        data:
          - refId: A
            datasourceUid: stepwatch-prometheus
            relativeTimeRange:
              from: 900
              to: 0
            model:
              refId: A
              instant: true
              expr: count without () (up{job="stepwatch"} == 0 or absent(up{job="stepwatch"}))
          - refId: C
            datasourceUid: __expr__
            model:
              refId: C
              type: threshold
              expression: A
              conditions:
                - evaluator:
                    type: gt
                    params:
                      - 0
