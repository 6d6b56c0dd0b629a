"""Close tracing: a tape of torch's operations, and the births of non-finite values on it."""
