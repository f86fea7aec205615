# Every key is optional. Paths start from this file's folder.
timezone: UTC
traces: {dir: traces, retention: 30d}
report: {schedule: "0 6 * * *"}

# alerts:
#   - {type: slack, url: "${SLACK_URL}", report: true}
#   - {type: webhook, url: "${ALERT_URL}", report: true}
# heartbeat: "${HEARTBEAT_URL}"
