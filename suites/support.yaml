# Did our code change? The model and the tools are both answered from the traces.
kind: replay
agent: dejarun.demo.agent:answer
schedule: "0 2 * * *"
dry_run: true
cases:
  - trace: support/*.jsonl
