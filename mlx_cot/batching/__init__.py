"""Which rows go together, as pure functions of lengths and options; and the iterator that builds them."""
