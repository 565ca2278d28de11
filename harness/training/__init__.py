"""The training API, its loop and the cache of trained artifacts."""
