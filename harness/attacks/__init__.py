"""The interface that attacks are written against: `Target`, the ascent loop and attack traits."""
