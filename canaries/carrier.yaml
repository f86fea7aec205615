# Did the world change? The carrier is asked again, and compared with the baselines.
schedule: "0 4 * * *"
user_agent: ShopAgent/1.0
cases:
  - name: tracking
    url: ${EXAMPLE_URL:-http://127.0.0.1:8471}/carrier/parcels/P-123
    same: ["$.currency"]
  - name: lockers
    url: ${EXAMPLE_URL:-http://127.0.0.1:8471}/carrier/lockers?city=Porto
  - name: terms
    url: ${EXAMPLE_URL:-http://127.0.0.1:8471}/carrier/terms
    compare: text
