"""The plans and prices of this folder's tests. The model `large` has no price."""

FREE = {"models": ["small"], "weight": 3, "max_output_tokens": 8, "monthly_budget": "5.50"}
OFFER = {
    "tenants": {"a": {}},
    "plans": {"free": FREE, "pro": {"weight": 10, "max_concurrent_requests": 200}},
    "prices": {"small": {"input": "0.20", "cached_input": "0.02", "output": "0.80"}},
}
