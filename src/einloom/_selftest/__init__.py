"""`einloom selftest`: whether a device agrees with the reference interpreter, and how fast it is."""
