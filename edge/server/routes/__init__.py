"""Each module has a `router` for one kind of request."""
