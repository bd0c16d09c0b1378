# Prometheus alert rules for fl5g. They expect scrape jobs named fl5g-agent and fl5g-coordinator.
# They watch the detector's health. Attacks are reported by its own alert outputs.
groups:
  - name: fl5g-station
    rules:
      - alert: Fl5gAgentDown
        expr: up{job="fl5g-agent"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The agent does not answer. See `journalctl -u fl5g-agent`.

      - alert: Fl5gSensorDown
        expr: fl5g_sensor_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: >-
            A sensor has stopped capturing or reporting. See `journalctl -u fl5g-sensor` on its host.
            If it is gone for good, run `fl5g-agent sensors retire NAME`.

      - alert: Fl5gNoFlows
        expr: increase(fl5g_flows_total{outcome="classified"}[10m]) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: No flow has been classified for ten minutes or more. Run `fl5g-agent doctor`.

      - alert: Fl5gFlowsRejected
        expr: >
          rate(fl5g_flows_total{outcome="rejected"}[5m])
          / ignoring (outcome) sum without (outcome) (rate(fl5g_flows_total[5m])) > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 1% of records cannot be read. `fl5g-agent status` shows the last reason.

      - alert: Fl5gMessagesDropped
        expr: rate(fl5g_messages_dropped_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Messages keep being lost or refused. `fl5g-agent status` counts them by reason.

      - alert: Fl5gSensorDropping
        expr: rate(fl5g_sensor_packets_dropped_total[5m]) > 0 or rate(fl5g_sensor_records_dropped_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A sensor keeps dropping packets or records. Give it a core of its own, or a filter.

      - alert: Fl5gSensorCannotParse
        expr: fl5g_sensor_mostly_unparsed == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A sensor cannot parse most of its packets. Mirror the link where it is plain IP, or set a filter.

      - alert: Fl5gFallingBehind
        expr: histogram_quantile(0.99, rate(fl5g_latency_seconds_bucket[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One batch in a hundred takes over 100 ms. The agent is short of processor time.

      - alert: Fl5gAlertsDropped
        expr: increase(fl5g_alerts_dropped_total[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: An output has lost alerts. `fl5g-agent incidents list` still has the incidents.

      - alert: Fl5gSubscriberBehind
        expr: increase(fl5g_publish_dropped_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: A ZeroMQ subscriber reads too slowly, and has missed alerts or verdicts.

      - alert: Fl5gPartFailing
        expr: fl5g_failing == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A part of the agent reports an error. Run `fl5g-agent doctor`.

      - alert: Fl5gTrainerRestarting
        expr: increase(fl5g_trainer_restarts_total[1h]) > 3
        labels: {severity: warning}
        annotations:
          summary: The trainer keeps failing. If signal 9 ends it, raise the unit's MemoryMax.

      - alert: Fl5gDrift
        expr: fl5g_drift > 0.4
        for: 6h
        labels: {severity: info}
        annotations:
          summary: Ordinary traffic differs from the first model's training data. Label some of it as normal.

  - name: fl5g-fleet
    rules:
      - alert: Fl5gCoordinatorDown
        expr: up{job="fl5g-coordinator"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The coordinator does not answer. Stations go on detecting, but do not learn.

      - alert: Fl5gStationOffline
        expr: fl5g_station_online == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: An enrolled station cannot take part in rounds. Run `fl5g-agent doctor` there.

      - alert: Fl5gStationBehind
        expr: >
          (fl5g_station_model_version < ignoring (station) group_left fl5g_coordinator_model_version)
          and fl5g_station_online == 1
        for: 6h
        labels: {severity: info}
        annotations:
          summary: A station is pinned, or has rejected the global model. See `fl5g-coordinator status`.

      - alert: Fl5gCertificateExpiring
        expr: fl5g_coordinator_certificate_expiry_timestamp_seconds - time() < 14 * 86400
        for: 2h
        labels: {severity: warning}
        annotations:
          summary: The coordinator has not renewed its certificate. Run `fl5g-coordinator renew`.
