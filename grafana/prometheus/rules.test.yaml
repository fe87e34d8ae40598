# promtool test rules rules.test.yaml
rule_files:
  - rules.yaml
evaluation_interval: 1m
tests:
  - name: overfitting fires
    interval: 1m
    input_series:
      - series: stepwatch_verdict{instance="box:8417",job="stepwatch",run="out",state="overfitting"}
        values: 1+0x40
      - series: stepwatch_best_step{instance="box:8417",job="stepwatch",run="out"}
        values: 88+0x40
      - series: stepwatch_best_loss_nats{instance="box:8417",job="stepwatch",run="out"}
        values: 2.5952+0x40
      - series: stepwatch_deciding_loss_nats{instance="box:8417",job="stepwatch",run="out"}
        values: 2.7934+0x40
      - series: stepwatch_evaluated_step{instance="box:8417",job="stepwatch",run="out"}
        values: 132+0x40
    alert_rule_test:
      - eval_time: 1m
        alertname: StepwatchOverfitting
        exp_alerts:
          - exp_labels:
              severity: warning
              job: stepwatch
              instance: box:8417
              run: out
              state: overfitting
            exp_annotations:
              summary: out is overfitting
              description: >-
                Validation loss is 2.7934 at step 132; its best was 2.5952 at step 88. Training loss has fallen
                since. Stop the run and go back to step 88; `stepwatch status` says where it is kept.
              page: http://box:8417/#run=out
  - name: another verdict is not overfitting
    interval: 1m
    input_series:
      - series: stepwatch_verdict{instance="box:8417",job="stepwatch",run="out",state="overfitting"}
        values: 0+0x40
      - series: stepwatch_verdict{instance="box:8417",job="stepwatch",run="out",state="improving"}
        values: 1+0x40
    alert_rule_test:
      - eval_time: 10m
        alertname: StepwatchOverfitting
        exp_alerts: []
  - name: val_rising fires
    interval: 1m
    input_series:
      - series: stepwatch_verdict{instance="box:8417",job="stepwatch",run="out",state="val_rising"}
        values: 1+0x40
      - series: stepwatch_best_step{instance="box:8417",job="stepwatch",run="out"}
        values: 88+0x40
      - series: stepwatch_best_loss_nats{instance="box:8417",job="stepwatch",run="out"}
        values: 2.5952+0x40
      - series: stepwatch_deciding_loss_nats{instance="box:8417",job="stepwatch",run="out"}
        values: 2.7934+0x40
      - series: stepwatch_evaluated_step{instance="box:8417",job="stepwatch",run="out"}
        values: 132+0x40
    alert_rule_test:
      - eval_time: 1m
        alertname: StepwatchValidationRising
        exp_alerts:
          - exp_labels:
              severity: warning
              job: stepwatch
              instance: box:8417
              run: out
              state: val_rising
            exp_annotations:
              summary: out's validation loss is rising
              description: >-
                Validation loss is 2.7934 at step 132; its best was 2.5952 at step 88. Check the learning rate and
                the data. If it does not recover, go back to step 88; `stepwatch status` says where it is kept.
              page: http://box:8417/#run=out
  - name: another verdict is not val_rising
    interval: 1m
    input_series:
      - series: stepwatch_verdict{instance="box:8417",job="stepwatch",run="out",state="val_rising"}
        values: 0+0x40
      - series: stepwatch_verdict{instance="box:8417",job="stepwatch",run="out",state="improving"}
        values: 1+0x40
    alert_rule_test:
      - eval_time: 10m
        alertname: StepwatchValidationRising
        exp_alerts: []
  - name: gap_widening fires
    interval: 1m
    input_series:
      - series: stepwatch_verdict{instance="box:8417",job="stepwatch",run="out",state="gap_widening"}
        values: 1+0x40
      - series: stepwatch_best_step{instance="box:8417",job="stepwatch",run="out"}
        values: 88+0x40
      - series: stepwatch_best_loss_nats{instance="box:8417",job="stepwatch",run="out"}
        values: 2.5952+0x40
      - series: stepwatch_deciding_loss_nats{instance="box:8417",job="stepwatch",run="out"}
        values: 2.7934+0x40
      - series: stepwatch_evaluated_step{instance="box:8417",job="stepwatch",run="out"}
        values: 132+0x40
    alert_rule_test:
      - eval_time: 1m
        alertname: StepwatchGapWidening
        exp_alerts:
          - exp_labels:
              severity: info
              job: stepwatch
              instance: box:8417
              run: out
              state: gap_widening
            exp_annotations:
              summary: out's validation loss has stopped falling
              description: >-
                Validation loss is 2.7934 at step 132; its best was 2.5952 at step 88. Training loss still falls,
                which is how overfitting starts.
              page: http://box:8417/#run=out
  - name: another verdict is not gap_widening
    interval: 1m
    input_series:
      - series: stepwatch_verdict{instance="box:8417",job="stepwatch",run="out",state="gap_widening"}
        values: 0+0x40
      - series: stepwatch_verdict{instance="box:8417",job="stepwatch",run="out",state="improving"}
        values: 1+0x40
    alert_rule_test:
      - eval_time: 10m
        alertname: StepwatchGapWidening
        exp_alerts: []
  - name: diverged fires
    interval: 1m
    input_series:
      - series: stepwatch_verdict{instance="box:8417",job="stepwatch",run="out",state="diverged"}
        values: 1+0x40
      - series: stepwatch_best_step{instance="box:8417",job="stepwatch",run="out"}
        values: 88+0x40
      - series: stepwatch_best_loss_nats{instance="box:8417",job="stepwatch",run="out"}
        values: 2.5952+0x40
      - series: stepwatch_deciding_loss_nats{instance="box:8417",job="stepwatch",run="out"}
        values: 2.7934+0x40
      - series: stepwatch_evaluated_step{instance="box:8417",job="stepwatch",run="out"}
        values: 132+0x40
    alert_rule_test:
      - eval_time: 1m
        alertname: StepwatchDiverged
        exp_alerts:
          - exp_labels:
              severity: critical
              job: stepwatch
              instance: box:8417
              run: out
              state: diverged
            exp_annotations:
              summary: out has diverged
              description: >-
                Validation loss is 2.7934 at step 132; its best was 2.5952 at step 88. Stop the run, lower the learning
                rate and go back to step 88; `stepwatch status` says where it is kept.
              page: http://box:8417/#run=out
  - name: another verdict is not diverged
    interval: 1m
    input_series:
      - series: stepwatch_verdict{instance="box:8417",job="stepwatch",run="out",state="diverged"}
        values: 0+0x40
      - series: stepwatch_verdict{instance="box:8417",job="stepwatch",run="out",state="improving"}
        values: 1+0x40
    alert_rule_test:
      - eval_time: 10m
        alertname: StepwatchDiverged
        exp_alerts: []
  - name: a short restart does not resolve a verdict
    interval: 1m
    input_series:
      - series: stepwatch_verdict{instance="box:8417",job="stepwatch",run="out",state="overfitting"}
        values: 1 1 stale
      - series: stepwatch_best_step{instance="box:8417",job="stepwatch",run="out"}
        values: 88+0x40
      - series: stepwatch_best_loss_nats{instance="box:8417",job="stepwatch",run="out"}
        values: 2.5952+0x40
      - series: stepwatch_deciding_loss_nats{instance="box:8417",job="stepwatch",run="out"}
        values: 2.7934+0x40
      - series: stepwatch_evaluated_step{instance="box:8417",job="stepwatch",run="out"}
        values: 132+0x40
    alert_rule_test:
      - eval_time: 10m
        alertname: StepwatchOverfitting
        exp_alerts:
          - exp_labels:
              severity: warning
              job: stepwatch
              instance: box:8417
              run: out
              state: overfitting
            exp_annotations:
              summary: out is overfitting
              description: >-
                Validation loss is 2.7934 at step 132; its best was 2.5952 at step 88. Training loss has fallen
                since. Stop the run and go back to step 88; `stepwatch status` says where it is kept.
              page: http://box:8417/#run=out
  - name: a first loss that is not finite fires
    interval: 1m
    input_series:
      - series: stepwatch_loss_finite{instance="box:8417",job="stepwatch",run="out",split="val"}
        values: 0+0x40
      - series: stepwatch_evaluated_step{instance="box:8417",job="stepwatch",run="out"}
        values: 132+0x40
    alert_rule_test:
      - eval_time: 1m
        alertname: StepwatchDiverged
        exp_alerts:
          - exp_labels:
              severity: critical
              job: stepwatch
              instance: box:8417
              run: out
            exp_annotations:
              summary: out has diverged
              description: >-
                Validation loss is unknown at step 132; its best was unknown at step unknown. Stop the run, lower
                the learning rate and go back to step unknown; `stepwatch status` says where it is kept.
              page: http://box:8417/#run=out
  - name: silence fires
    interval: 1m
    input_series:
      - series: stepwatch_last_checkpoint_timestamp_seconds{instance="box:8417",job="stepwatch",run="out"}
        values: 0+0x40
      - series: stepwatch_run_finished{instance="box:8417",job="stepwatch",run="out"}
        values: 0+0x40
      - series: stepwatch_best_step{instance="box:8417",job="stepwatch",run="out"}
        values: 88+0x40
      - series: stepwatch_last_checkpoint_step{instance="box:8417",job="stepwatch",run="out"}
        values: 176+0x40
      - series: stepwatch_stall_threshold_seconds{instance="box:8417",job="stepwatch",run="out"}
        values: 600+0x40
    alert_rule_test:
      - eval_time: 20m
        alertname: StepwatchNoNewCheckpoint
        exp_alerts:
          - exp_labels:
              severity: warning
              job: stepwatch
              instance: box:8417
              run: out
            exp_annotations:
              summary: out has stopped saving checkpoints
              description: >-
                Nothing has been saved since step 176, for over 600 seconds. Check that the job is alive. The best
                so far is step 88.
              page: http://box:8417/#run=out
  - name: a finished run is not stalled
    interval: 1m
    input_series:
      - series: stepwatch_last_checkpoint_timestamp_seconds{instance="box:8417",job="stepwatch",run="out"}
        values: 0+0x40
      - series: stepwatch_run_finished{instance="box:8417",job="stepwatch",run="out"}
        values: 1+0x40
      - series: stepwatch_stall_threshold_seconds{instance="box:8417",job="stepwatch",run="out"}
        values: 600+0x40
    alert_rule_test:
      - eval_time: 20m
        alertname: StepwatchNoNewCheckpoint
        exp_alerts: []
  - name: a refused model fires at once
    interval: 1m
    input_series:
      - series: stepwatch_unsupported{instance="box:8417",job="stepwatch",run="out"}
        values: 1+0x40
      - series: stepwatch_evaluation_failure_streak{instance="box:8417",job="stepwatch",run="out"}
        values: 1+0x40
    alert_rule_test:
      - eval_time: 0m
        alertname: StepwatchEvaluationFailing
        exp_alerts:
          - exp_labels:
              severity: warning
              job: stepwatch
              instance: box:8417
              run: out
            exp_annotations:
              summary: out's checkpoints cannot be scored
              description: >-
                The last 1 attempts failed, so overfitting would go unseen; `stepwatch status` gives the cause.
                The last step scored is unknown, and the best so far is step unknown.
              page: http://box:8417/#run=out
  - name: three failures fire
    interval: 1m
    input_series:
      - series: stepwatch_unsupported{instance="box:8417",job="stepwatch",run="out"}
        values: 0+0x40
      - series: stepwatch_best_step{instance="box:8417",job="stepwatch",run="out"}
        values: 88+0x40
      - series: stepwatch_evaluated_step{instance="box:8417",job="stepwatch",run="out"}
        values: 132+0x40
      - series: stepwatch_evaluation_failure_streak{instance="box:8417",job="stepwatch",run="out"}
        values: 3+0x40
    alert_rule_test:
      - eval_time: 1m
        alertname: StepwatchEvaluationFailing
        exp_alerts:
          - exp_labels:
              severity: warning
              job: stepwatch
              instance: box:8417
              run: out
            exp_annotations:
              summary: out's checkpoints cannot be scored
              description: >-
                The last 3 attempts failed, so overfitting would go unseen; `stepwatch status` gives the cause.
                The last step scored is 132, and the best so far is step 88.
              page: http://box:8417/#run=out
  - name: two failures do not
    interval: 1m
    input_series:
      - series: stepwatch_unsupported{instance="box:8417",job="stepwatch",run="out"}
        values: 0+0x40
      - series: stepwatch_evaluation_failure_streak{instance="box:8417",job="stepwatch",run="out"}
        values: 2+0x40
    alert_rule_test:
      - eval_time: 10m
        alertname: StepwatchEvaluationFailing
        exp_alerts: []
  - name: an old unscored checkpoint fires
    interval: 1m
    input_series:
      - series: stepwatch_unscored_since_timestamp_seconds{instance="box:8417",job="stepwatch",run="out"}
        values: 0+0x40
      - series: stepwatch_best_step{instance="box:8417",job="stepwatch",run="out"}
        values: 88+0x40
      - series: stepwatch_evaluated_step{instance="box:8417",job="stepwatch",run="out"}
        values: 132+0x40
      - series: stepwatch_last_checkpoint_step{instance="box:8417",job="stepwatch",run="out"}
        values: 176+0x40
      - series: stepwatch_stall_threshold_seconds{instance="box:8417",job="stepwatch",run="out"}
        values: 600+0x40
      - series: stepwatch_backlog_checkpoints{instance="box:8417",job="stepwatch",run="out"}
        values: 2+0x40
    alert_rule_test:
      - eval_time: 20m
        alertname: StepwatchFallingBehind
        exp_alerts:
          - exp_labels:
              severity: warning
              job: stepwatch
              instance: box:8417
              run: out
            exp_annotations:
              summary: stepwatch is falling behind out
              description: >-
                2 checkpoints are waiting; the trainer is at step 176 and scoring at step 132. Lower sample_bytes
                or raise workers. The best so far is step 88.
              page: http://box:8417/#run=out
  - name: a recent one does not
    interval: 1m
    input_series:
      - series: stepwatch_unscored_since_timestamp_seconds{instance="box:8417",job="stepwatch",run="out"}
        values: 0+0x40
      - series: stepwatch_stall_threshold_seconds{instance="box:8417",job="stepwatch",run="out"}
        values: 600+0x40
    alert_rule_test:
      - eval_time: 9m
        alertname: StepwatchFallingBehind
        exp_alerts: []
  - name: a run that stays stuck fires, and one that was stuck for a while does not
    interval: 1m
    input_series:
      - series: stepwatch_run_stuck{instance="box:8417",job="stepwatch",run="out"}
        values: 1+0x20
      - series: stepwatch_run_stuck{instance="box:8417",job="stepwatch",run="other"}
        values: 1 1 1 0+0x17
    alert_rule_test:
      - eval_time: 6m
        alertname: StepwatchStuck
        exp_alerts:
          - exp_labels:
              severity: warning
              instance: box:8417
              job: stepwatch
              run: out
            exp_annotations:
              summary: stepwatch is stuck on out
              description: A mount or a download has stopped answering, so nothing new is seen or scored; `stepwatch
                status` names it.
              page: http://box:8417/#run=out
  - name: a failed scrape fires
    interval: 1m
    input_series:
      - series: up{job="stepwatch"}
        values: 0+0x20
    alert_rule_test:
      - eval_time: 6m
        alertname: StepwatchDown
        exp_alerts:
          - exp_labels:
              severity: critical
              job: stepwatch
            exp_annotations:
              summary: stepwatch is down
              description: No run is being watched. Start the daemon again; it scores the checkpoints that are still
                on disk.
  - name: no target fires
    interval: 1m
    input_series: []
    alert_rule_test:
      - eval_time: 6m
        alertname: StepwatchDown
        exp_alerts:
          - exp_labels:
              severity: critical
              job: stepwatch
            exp_annotations:
              summary: stepwatch is down
              description: No run is being watched. Start the daemon again; it scores the checkpoints that are still
                on disk.
  - name: a good scrape does not
    interval: 1m
    input_series:
      - series: up{job="stepwatch"}
        values: 1+0x20
    alert_rule_test:
      - eval_time: 6m
        alertname: StepwatchDown
        exp_alerts: []
