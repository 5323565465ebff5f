"""What tokens cost, by the list prices in genai-prices. Nothing is fetched."""

from __future__ import annotations

from coral.gateway.metering import Usage


def cost_of(model: str, usage: Usage, service_tier: str = "") -> float | None:
    """In US dollars, or None if the model has no known price."""
    import genai_prices

    counts = {
        "input_tokens": usage.input,
        "cache_read_tokens": usage.cache_read,
        "cache_write_tokens": usage.cache_write,
        "cache_write_1h_tokens": usage.cache_write_1h,
        "output_tokens": usage.output,
        "web_searches": usage.searches,
    }
    try:
        price = genai_prices.calc_price(
            genai_prices.Usage(**{name: count for name, count in counts.items() if count}),
            model.rpartition("/")[2],  # Routers put the maker's name first.
            price_context={"service_tier": service_tier} if service_tier else None,
        )
    except LookupError:
        return None
    # A model that is listed as free would otherwise be under no cap at all.
    return float(price.total_price) if price.model_price.output_mtok else None


def is_priced(model: str) -> bool:
    return cost_of(model, Usage()) is not None
