"""The current snapshot, the fact-fetching loop, the flow table and the observed names."""
