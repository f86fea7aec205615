# A working deployment for the example agent in runner/dejarun/demo.
# `dejarun run support` needs nothing else. The other jobs need the example's shop, carrier
# and model, which `python -m dejarun.demo` serves.
timezone: UTC
state: .dejarun
traces: {dir: traces, retention: 30d}
report: {schedule: "0 6 * * *"}
web: {listen: "${EXAMPLE_LISTEN:-127.0.0.1:8470}"}
alerts:
  - {type: webhook, url: "${EXAMPLE_ALERT_URL:-http://127.0.0.1:8471/alerts}"}
