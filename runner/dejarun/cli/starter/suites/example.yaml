# Did our code change behaviour? Model and tools answer from the recording.
kind: replay
agent: example_agent:answer
schedule: every 30m
dry_run: true # a recorded write gets its recorded result; no write ever runs
cases:
  - trace: example/*.jsonl
