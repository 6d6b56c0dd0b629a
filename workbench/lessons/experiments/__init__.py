"""The lessons' experiments: small, real programs, judged by the same checks as a user's."""
