"""The support agent's tools."""

import os
from dataclasses import dataclass
from functools import cache

import httpx

import dejarun

DEFAULT_URL = "http://127.0.0.1:8471"


@dataclass
class Parcel:
    status: str
    eta: str


def base_url() -> str:
    return os.environ.get("EXAMPLE_URL") or DEFAULT_URL


@cache
def client() -> httpx.Client:
    return httpx.Client(headers={"User-Agent": "ShopAgent/1.0"}, timeout=120)


@dejarun.tool(effect="read")
def search_orders(customer_id: str) -> list[dict[str, str]]:
    """List a customer's orders."""
    response = client().get(f"{base_url()}/shop/orders", params={"customer": customer_id})
    return list(response.raise_for_status().json()["orders"])


@dejarun.tool(effect="read", replay_at="http")
def track_parcel(parcel_id: str) -> Parcel:
    """Say where a parcel is."""
    found = client().get(f"{base_url()}/carrier/parcels/{parcel_id}").raise_for_status().json()
    return Parcel(found["status"], found["eta"])


@dejarun.tool(effect="read")
def find_lockers(city: str) -> list[str]:
    """List the parcel lockers in a city."""
    response = client().get(f"{base_url()}/carrier/lockers", params={"city": city})
    return [locker["name"] for locker in response.raise_for_status().json()["lockers"]]


@dejarun.tool(effect="write", stub={"refunded": True})
def refund(order_id: str) -> dict[str, bool]:
    """Refund an order."""
    response = client().post(f"{base_url()}/shop/refunds", json={"order_id": order_id})
    return dict(response.raise_for_status().json())
