# Did our code change behaviour? Model and tools answer from the recording.
kind: replay
agent: example_agent:answer
schedule: every 30m
dry_run: true # a recorded write gets its recorded result; no write ever runs
sandbox: true # on Linux, the kernel stops any other write, and the network
cases:
  - trace: example/*.jsonl
