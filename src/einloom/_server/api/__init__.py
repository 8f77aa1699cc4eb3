"""The vendors' forms. Each route's module reads a body into an order, and writes a job's news as its answer."""
