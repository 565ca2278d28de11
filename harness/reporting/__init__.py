"""Generate tables, requirement checks and leaderboards from a store, without torch or plugins."""
