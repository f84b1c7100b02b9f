"""`labsupport selftest`: run the solved labs on this machine. docs/selftest.md has the report."""
