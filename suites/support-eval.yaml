# Did the model change? It is asked again, and the tools are answered from the traces.
kind: eval
agent: dejarun.demo.agent:answer
schedule: "0 3 * * *"
repeat: 5
dry_run: true
# Failed production runs become cases by themselves.
seed: {failed_within: 30d, max_cases: 20}
cases:
  - name: orders
    trace: support/orders.jsonl
    expect:
      - calls: {tool: search_orders, args: {customer_id: C-9}}
      - never_calls: refund
  - name: tracking
    trace: support/tracking.jsonl
    turns: 1
    expect:
      - calls: {tool: track_parcel, args: {parcel_id: P-123}}
  - name: refund
    trace: support/refund.jsonl
    turns: 1
    expect:
      - calls: {tool: refund, args: {order_id: A-200}}
