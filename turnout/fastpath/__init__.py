"""All that decides a flow or answers a query without the judge."""
