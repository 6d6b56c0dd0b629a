// Hides the real one: plain.h has declared all of it.
